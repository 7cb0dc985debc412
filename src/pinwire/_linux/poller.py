"""Waits on many event sources at once, with epoll."""

import errno
import operator
import os
import weakref
from typing import Any, Protocol

from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.interrupts import suppress
from pinwire._util.unpatched import select


class Pollable(Protocol):
    def watch(self) -> int:
        """Returns a descriptor that is signalled at the next event, or -1 if none can come."""


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class Descriptor:
    """A `Pollable` over an object that has only `fileno`."""

    def __init__(self, owner: HasFileno) -> None:
        self._owner = owner

    def watch(self) -> int:
        return self._owner.fileno()


def as_pollable(source: Any) -> Pollable:
    pollable: Pollable = source if hasattr(source, "watch") else Descriptor(source)
    return pollable


class EventFd:
    """An event source that this process signals itself."""

    _fd = -1

    def __init__(self) -> None:
        # `map` and unpacking store the descriptor without running Python code in between. After a
        # plain call, Ctrl-C could come before the assignment and leak it.
        (self._fd,) = map(os.eventfd, [0], [os.EFD_CLOEXEC | os.EFD_NONBLOCK])

    def watch(self) -> int:
        return self._fd

    def ring(self) -> None:
        if self._fd >= 0:
            os.eventfd_write(self._fd, 1)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._fd)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.close()


class Poller:
    """An epoll set of event sources.

    Their eventfds are edge-triggered and never read, so any number of pollers can share one. A
    source stays registered after a wait, which saves system calls in the next wait.
    """

    def __init__(self) -> None:
        with explain_descriptors("waiting", 1):
            self.epoll = select.epoll()
        self._known: dict[int, weakref.ref[Pollable]] = {}

    def watch(self, source: Pollable) -> int:
        return self.add(source, source.watch())

    def add(self, source: Pollable, fd: int) -> int:
        """For a descriptor that the source has just been asked to signal."""
        known = self._known.get(fd)
        if fd >= 0 and (known is None or known() is not source):
            try:
                self.epoll.register(fd, select.EPOLLIN | select.EPOLLET)
            except OSError as error:
                if error.errno is None:
                    raise  # a signal handler raised it, not epoll
                if source.watch() != fd:
                    return -1  # another thread has just closed it
                # EEXIST means that an earlier call was interrupted before it could record this.
                if error.errno != errno.EEXIST:
                    hint = "; raise fs.epoll.max_user_watches" * (error.errno == errno.ENOSPC)
                    text = f"cannot wait: epoll_ctl failed with {error.strerror!r}{hint}"
                    raise OSError(error.errno, text) from None
            self._known[fd] = weakref.ref(source)
        return fd


class DescriptorSet:
    """The descriptors, and objects with `fileno`, that one call of `wait` was given."""

    def __init__(self, items: list[Any]) -> None:
        self._items = [(item, _descriptor_of(item)) for item in items]
        self._poll = select.poll()
        for _, fd in self._items:
            self._poll.register(fd, select.POLLIN)

    def readable(self) -> list[Any]:
        events = dict(self._poll.poll(0))
        for fd, event in events.items():
            if event & select.POLLNVAL:
                raise OSError(errno.EBADF, f"cannot wait for descriptor {fd}: it is not open")
        return [item for item, fd in self._items if fd in events]

    def sleep(self, epoll: int, ms: int) -> None:
        """Sleeps until one of them or the epoll set is readable, or for `ms`."""
        self._poll.register(epoll, select.POLLIN)
        self._poll.poll(ms)
        self._poll.unregister(epoll)


def _descriptor_of(item: Any) -> int:
    fd = item.fileno() if hasattr(item, "fileno") else item
    if isinstance(fd, bool) or not hasattr(type(fd), "__index__"):
        raise TypeError(
            "wait takes connections, listeners and requests, descriptors and objects with "
            f"fileno(); got {type(item).__name__}"
        )
    if not 0 <= (number := operator.index(fd)) < 2**31:
        raise ValueError(f"cannot wait for {item!r}: it is closed, or is no descriptor")
    return number
