"""`Pipe` and `wait`. `Listener` and `Client` are the standard ones."""

import _socket
import io
import time
from collections.abc import Iterable
from multiprocessing import connection as _standard
from multiprocessing.connection import Client, Listener
from typing import Any, TypeVar

from pinwire._queue.descriptor import OwnedDescriptor
from pinwire._queue.ends import BaseConnection
from pinwire._queue.fifo import Fifo
from pinwire._queue.memory.segment import Segment
from pinwire._util.deadline import Timeout, seconds_in
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.unpatched import select
from pinwire.multiprocessing._fallback import fall_back

__all__ = ["Client", "Listener", "Pipe", "wait"]

_CAPACITY = 1 << 20  # a send waits while this many bytes are unread
_MAX_SLEEP = 0.1  # seconds; a sender may be killed between a message and its doorbell

_Waitable = TypeVar("_Waitable")


class Connection(BaseConnection, _standard.Connection):
    """An end of a `Pipe`. Given a descriptor instead, it returns a standard connection.

    Messages go through shared memory. Each end also has one end of a socket, on which nothing is
    sent: the kernel counts its copies, and so tells the other side when the last one has gone.
    """

    _epoll: Any = None

    def __new__(cls, handle: int, readable: bool = True, writable: bool = True) -> Any:
        return _standard.Connection(handle, readable, writable)

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_closed()  # type: ignore[attr-defined]
        return _make_end, (self._incoming, self._outgoing, self._socket)

    def __del__(self) -> None:
        self.close()

    @property
    def _handle(self) -> int | None:
        return None if self._incoming is None and self._outgoing is None else self._peer

    @property
    def _readable(self) -> bool:
        return self._directions[0]

    @_readable.setter
    def _readable(self, readable: bool) -> None:
        """The base class gives up reading after a message that was too long."""
        self._directions: tuple[bool, bool] = readable, self._directions[1]
        self._attach(None, self._outgoing, self._socket)

    @property
    def _writable(self) -> bool:
        return self._directions[1]

    def close(self) -> None:
        """Closes this copy of the end."""
        fifos = self._incoming, self._outgoing
        self._attach(None, None, None)
        self._epoll = None
        for fifo in filter(None, fifos):
            fifo.wake_all()

    def fileno(self) -> int:
        """A descriptor that is readable while a receive would not wait. It is only for waiting."""
        self._check_closed()  # type: ignore[attr-defined]
        if self._incoming is None:
            return self._outgoing.doorbell.fd if self._peer < 0 else self._peer  # type: ignore[union-attr]
        if self._epoll is None:
            epoll = select.epoll()
            for fd in self._descriptors():
                epoll.register(fd, select.EPOLLIN)
            self._epoll = epoll
        return int(self._epoll.fileno())

    def _descriptors(self) -> list[int]:
        """Those of which one is readable while a receive would not wait."""
        if (incoming := self._incoming) is None:
            return [self.fileno()]
        incoming.watch()
        return [incoming.doorbell.fd, self._peer] if self._peer >= 0 else [incoming.doorbell.fd]

    def _has_message(self) -> bool:
        return (incoming := self._incoming) is not None and not incoming.is_empty()

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        file = io.BytesIO(self._take_bytes())
        size = file.seek(0, io.SEEK_END)
        return None if maxsize is not None and size > maxsize else file


def _make_end(
    incoming: Fifo | None, outgoing: Fifo | None, socket: OwnedDescriptor | None
) -> Connection:
    end: Connection = BaseConnection.__new__(Connection)
    end._directions = incoming is not None, outgoing is not None
    end._attach(incoming, outgoing, socket)
    return end


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Returns the two ends of a pipe. Unless it is duplex, the first only receives."""
    with explain_descriptors("a pipe", 5):
        segment = Segment()
        back, forth = Fifo(segment, 0), Fifo(segment, 1) if duplex else None
        first, second = (OwnedDescriptor(end.detach()) for end in _socket.socketpair())
    for fifo in filter(None, (back, forth)):
        fifo.limit(0, _CAPACITY)
    return _make_end(back, forth, first), _make_end(forth, back, second)


def wait(object_list: Iterable[_Waitable], timeout: Timeout = None) -> list[_Waitable]:
    """Returns those that are ready, of connections, sockets and the sentinels of processes."""
    objects: list[Any] = list(object_list)
    seconds = seconds_in(timeout)
    ends = [one for one in objects if isinstance(one, Connection)]
    if not ends:
        return _standard.wait(objects, seconds)  # type: ignore[return-value]
    deadline = None if seconds is None else time.monotonic() + seconds
    poller = select.poll()
    owners: dict[int, list[int]] = {}
    for one in objects:
        for fd in one._descriptors() if isinstance(one, Connection) else [_fd_of(one)]:
            poller.register(fd, select.POLLIN)
            owners.setdefault(fd, []).append(id(one))
    while True:
        left = _MAX_SLEEP if deadline is None else min(deadline - time.monotonic(), _MAX_SLEEP)
        waiting = {id(end) for end in ends if end._has_message()}
        events = poller.poll(0 if waiting or left <= 0 else 1000 * left)
        waiting.update(owner for fd, _ in events for owner in owners[fd])
        ready = [one for one in objects if id(one) in waiting and _is_ready(one)]
        if ready or left <= 0:
            return ready


def _fd_of(one: Any) -> int:
    fd = one if isinstance(one, int) else one.fileno() if hasattr(one, "fileno") else None
    if fd is None or fd < 0:
        raise ValueError(f"cannot wait for {one!r}, which is no descriptor and has no open one")
    return int(fd)


def _is_ready(one: object) -> bool:
    """Another process may have taken the message that rang the doorbell."""
    return not isinstance(one, Connection) or one._incoming is None or one.poll()


__getattr__ = fall_back(__name__, _standard)
