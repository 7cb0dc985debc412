"""What the data path needs from a device, without the GIL.

Each back end has a subclass, which it makes from the addresses of its driver's functions. Any
thread may call any method, whatever context is current there, and finds that context unchanged.
"""

import cython
from cython import NULL, bint, p_char, p_int, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._devices.engine import Outcome, Release, Rows, outcome_of


@cython.cclass
class Engine:
    """A queue of copies and a bounce buffer, which it frees when it is dropped."""

    # One thread at a time copies. The copies wait for no stream of the user's.

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        """Queues a copy, which `flush` or `finish` starts at the latest.

        Those between two `finish` calls may run in any order. The device's side is checked
        already, but may span adjacent allocations. The host's side lies either wholly in `bounce`
        or wholly outside it.
        """

    def finish(self) -> Outcome:
        """Waits for the copies, whose data every stream then sees. None outlasts a failure."""

    # These use no queue, and may run beside the others.

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        """For an allocation whose IPC handle is empty. The caller closes the descriptor."""

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        """Whether an allocation that `Backend.export_ipc` has shared is still there."""

    def open(
        self,
        handle: p_char,
        handle_size: uint32_t,
        fd: cython.int,
        length: uint64_t,
        base: pointer[p_char],
    ) -> Outcome:
        """Maps another process's allocation, by its handle or, if that is empty, by `fd`.

        The handle and the length are a peer's word: this fails unless all `length` bytes are there.
        The caller closes the descriptor.
        """

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        """Undoes one `open`, by this engine or another of the same device.

        Where the driver would first wait for the device, that is left to another thread.
        """

    def flush(self) -> Outcome:
        """Starts the copies that `copy` has held back."""
        return outcome_of(NULL, 0)

    def pin(self, base: p_char, length: uint64_t, undo: pointer[Release]) -> Outcome:
        """Pins a mapping that nothing else uses. `undo` then unpins it, and unmaps it too."""

    def prepare_stores(self) -> cython.int:
        """Comes before `store`, if the user has asked for that."""
        return 0

    def store(self, target: p_char, source: p_char, size: uint64_t) -> bint:
        """Uploads at once, by the processor's own stores. False if it cannot."""
        return False


@cython.cclass
class Event:
    """Completes when the work that a stream had queued at some moment has ended."""

    def query(self, complete: pointer[bint]) -> Outcome:
        """Never waits."""


@cython.cclass
class Locator:
    """Tells quickly whether an allocation that `Backend.find` has described is still there."""

    def generation_at(self, place: uint64_t) -> uint64_t:
        """Of the allocation that holds the address, on any device of its kind. 0 if unknown."""
