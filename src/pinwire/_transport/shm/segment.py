"""The memory and descriptors that two ends share, before either is in use."""

import errno
import os
import socket
from contextlib import ExitStack

import cython
from cython import NULL, address, cast, pointer, sizeof
from cython.cimports.libc import errno as c_errno
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import add, load, store, swap
from cython.cimports.pinwire._linux.memfd import map_sealed
from cython.cimports.pinwire._transport.shm.segment import Side
from cython.cimports.posix.mman import munmap

from pinwire._linux import memfd
from pinwire._util.unpatched import socket_pair
from pinwire.errors import ProtocolError

SIZE = 2 * sizeof(Side)


@cython.final
@cython.cclass
class End:
    """One unused end. It owns the descriptors that it is given, and may be copied to processes."""

    def __init__(
        self, sock: socket.socket, memory: int, event_fd: int, peer_event_fd: int, side: int
    ) -> None:
        self.socket = sock
        self.memory, self.event_fd, self.peer_event_fd, self.side = (
            memory,
            event_fd,
            peer_event_fd,
            side,
        )

    def descriptors(self) -> tuple[int, int, int]:
        return self.memory, self.event_fd, self.peer_event_fd

    def count_copies(self, change: cython.int) -> None:
        """Adjusts the count of copies. An unused end that vanishes with any left counts as lost."""
        add(address(self.own().copies), change)

    def claim(self) -> bool:
        """Claims the end. Returns True, on every call, only for the copy that claimed it first."""
        self.is_ours = (self.is_ours and self.generation == fork.generation) or not swap(
            address(self.own().claimed), 1
        )
        return self.is_ours

    def leave(self) -> None:
        """Records that the pair's creator has left this end for its children to use or close."""
        store(address(self.own().left), 1)

    @property
    def was_left(self) -> bool:
        return load(address(self.own().left)) != 0

    def close(self) -> None:
        """Drops this copy's descriptors, if no link has taken them."""
        if self.sides != NULL and self.generation == fork.generation:
            munmap(self.sides, 2 * sizeof(Side))
        self.sides = NULL
        fork.forget(self.socket.fileno())
        self.socket.close()
        for fd in self.descriptors():
            fork.close_tracked(fd)
        self.memory = self.event_fd = self.peer_event_fd = -1

    def __del__(self) -> None:
        if self.memory >= 0 and self.socket is not None:  # an interrupt prevented `close`
            self.close()

    def own(self) -> pointer[Side]:
        if self.sides == NULL or self.generation != fork.generation:
            self.generation, self.is_ours = fork.generation, False
            self.sides = cast(pointer[Side], map_sealed(self.memory, 2 * sizeof(Side), True))
        if self.sides != NULL:
            return self.sides + self.side
        code = c_errno.errno
        if code == errno.EPROTO:
            raise ProtocolError("the peer's shared memory is too small, or is not sealed")
        text = f"cannot map {SIZE} bytes of shared memory: {os.strerror(code)}"
        raise MemoryError(text) if code == errno.ENOMEM else OSError(code, text)

    def take_mapping(self) -> pointer[Side]:
        sides = self.own() - self.side
        self.sides = NULL
        return sides


def create_end(sock: socket.socket) -> End:
    """Creates side 0 of a segment. The peer needs its `descriptors`, with the eventfds swapped."""
    with ExitStack() as undo:
        memory = memfd.create("pinwire", SIZE)
        undo.callback(os.close, memory)
        event_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        undo.callback(os.close, event_fd)
        end = End(sock, memory, event_fd, os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), 0)
        undo.pop_all()
    return end


def create_pair() -> tuple[End, End]:
    with ExitStack() as undo:
        near, far = map(undo.enter_context, socket_pair())
        first = create_end(near)
        undo.callback(first.close)
        second = End(far, -1, -1, -1, 1)
        undo.callback(second.close)
        second.memory = os.dup(first.memory)
        second.event_fd = os.dup(first.peer_event_fd)
        second.peer_event_fd = os.dup(first.event_fd)
        first.count_copies(1)
        second.count_copies(1)
        undo.pop_all()
    return first, second
