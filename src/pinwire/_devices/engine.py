"""What the data path needs from a device, without the GIL.

Each back end has a subclass, which it makes from the addresses of its driver's functions. Any
thread may call any method, whatever context is current there, and finds that context unchanged.
"""

import cython
from cython import NULL, address, bint, p_char, p_int, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._devices.engine import Outcome, Release, Rows, outcome_of


@cython.cclass
class Engine:
    """A queue of copies and a bounce buffer, which it frees when it is dropped."""

    # Only one thread at a time may copy. The copies do not wait for the user's streams.

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        """Queues a copy, which `flush` or `finish` starts at the latest.

        Copies between two `finish` calls may run in any order. The caller has checked the device
        range, which may span adjacent allocations. The host range lies either wholly in `bounce` or
        wholly outside it.
        """

    def finish(self) -> Outcome:
        """Waits for the copies, whose data every stream then sees.

        No copy is still running when it returns, even after a failure.
        """

    # The methods below do not use the queue, and may run at the same time as copies.

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        """Exports a descriptor, for the caller to close, where the IPC handle is empty."""

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        """Returns whether an allocation that `Backend.export_ipc` has shared still exists."""

    def open(
        self,
        handle: p_char,
        handle_size: uint32_t,
        fd: cython.int,
        length: uint64_t,
        base: pointer[p_char],
    ) -> Outcome:
        """Maps another process's allocation, by its handle or, if that is empty, by `fd`.

        The handle and the length are untrusted input, so this fails unless the allocation has all
        `length` bytes. The caller closes the descriptor.
        """

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        """Undoes one `open`, by this engine or another of the same device.

        If the driver would first wait for the device, the call is left to another thread.
        """

    def flush(self) -> Outcome:
        """Starts the copies that `copy` has held back."""
        return outcome_of(NULL, 0)

    def pin(self, base: p_char, length: uint64_t, undo: pointer[Release]) -> Outcome:
        """Pins a mapping that nothing else uses. `undo` then unpins it, and unmaps it too."""

    def prepare_stores(self) -> cython.int:
        """Sets up for `store`. It is called only if the user has set the `gdrcopy` option."""
        return 0

    def store(self, target: p_char, source: p_char, size: uint64_t) -> bint:
        """Uploads at once, with the CPU's own stores. Returns False if it cannot."""
        return False

    # These map another process's chunks side by side, where the driver can.

    def reserve(self, length: uint64_t, base: pointer[p_char]) -> Outcome:
        """Reserves a range of addresses for `map_chunk`."""
        return outcome_of("a reservation of addresses", -1)

    def unreserve(self, base: p_char, length: uint64_t) -> cython.void:
        """Frees a reserved range, after the chunks that `unmap_chunk` was given."""

    def map_chunk(self, fd: cython.int, base: p_char, length: uint64_t) -> Outcome:
        """Like `open` by descriptor, but at unused addresses of a reserved range."""

    def unmap_chunk(self, base: p_char, length: uint64_t) -> cython.void:
        """Undoes `map_chunk`. The addresses are unused once `releasing` has done its queue."""


@cython.cclass
class Event:
    """Completes when the work that a stream had queued at some moment has ended."""

    def query(self, complete: pointer[bint]) -> Outcome:
        """Sets `complete` to whether the work has ended, without waiting."""

    def is_complete(self, backend: object) -> bool:
        complete: bint = False
        outcome = self.query(address(complete))
        if outcome.code:
            raise backend.error(outcome.call.decode(), outcome.code)
        return complete


@cython.cclass
class Locator:
    """Tells quickly whether an allocation that `Backend.find` has described is still there."""

    def generation_at(self, addr: uint64_t) -> uint64_t:
        """Returns the generation of the allocation that holds the address, or 0 if it is unknown.

        The address may be on any device of this kind.
        """
