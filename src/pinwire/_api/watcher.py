"""Sleeps until any of many sources has news."""

import os
import select
import weakref
from contextlib import suppress
from typing import Protocol

from pinwire._linux.limits import explain_descriptors


class Source(Protocol):
    def watch(self) -> int:
        """Returns a descriptor that is signalled at the next news, or -1 once there can be none."""


class Bell:
    """A source that this process rings itself."""

    _fd = -1

    def __init__(self) -> None:
        # Stored by C code, as Ctrl-C could come between a call and an assignment.
        (self._fd,) = map(os.eventfd, [0], [os.EFD_CLOEXEC | os.EFD_NONBLOCK])

    def watch(self) -> int:
        return self._fd

    def ring(self) -> None:
        if self._fd >= 0:
            os.eventfd_write(self._fd, 1)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.close()


class Watcher:
    """Bells are edge-triggered and never emptied, so any number of watchers can share one.

    A source stays registered after a wait, which saves the system calls of the next one.
    """

    def __init__(self) -> None:
        with explain_descriptors("waiting", 1):
            self.epoll = select.epoll()
        self._known: dict[int, weakref.ref[Source]] = {}

    def watch(self, source: Source) -> int:
        fd = source.watch()
        known = self._known.get(fd)
        if fd >= 0 and (known is None or known() is not source):
            with suppress(OSError):  # another thread has just closed it
                self.epoll.register(fd, select.EPOLLIN | select.EPOLLET)
                self._known[fd] = weakref.ref(source)
        return fd
