"""What the data path needs from a device, without the GIL.

Each back end has a subclass, which it makes from the addresses of its driver's functions. Any
thread may call any method, whatever context is current there, and finds that context unchanged.
"""

import cython
from cython import bint, p_char, p_int, pointer
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.pinwire._devices.engine import Outcome, Rows


@cython.cclass
class Engine:
    """A queue of copies and a bounce buffer, which it frees when it is dropped."""

    # One thread at a time copies. The copies wait for no stream of the user's.

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        """Starts a copy. Those between two `finish` calls may run in any order.

        The device's side is checked already, but may span adjacent allocations. The host's side
        lies either wholly in `bounce` or wholly outside it.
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
        """Undoes one `open`, by this engine or another of the same device."""
