"""Sleeps until any of many sources has news."""

import os
import select
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from pinwire._linux import fork
from pinwire._linux.limits import explain_descriptors


class Source(Protocol):
    def watch(self) -> int:
        """Returns a descriptor that is signalled at the next news, or -1 once there can be none."""


class Bell:
    """A source that this process rings itself."""

    def __init__(self) -> None:
        self._fd = -1
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def watch(self) -> int:
        return self._fd

    def ring(self) -> None:
        if self._fd >= 0:
            os.eventfd_write(self._fd, 1)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class Watcher:
    """Bells are edge-triggered and never emptied, so any number of watchers can share one.

    A source stays registered after a wait, which saves the system calls of the next one.
    """

    def __init__(self) -> None:
        with explain_descriptors("waiting", 1):
            self.epoll = select.epoll()
        self.generation = fork.current_generation()
        self._known: dict[int, weakref.ref[Source]] = {}

    def watch(self, source: Source) -> int:
        fd = source.watch()
        known = self._known.get(fd)
        if fd >= 0 and (known is None or known() is not source):
            with suppress(OSError):  # another thread has just closed it
                self.epoll.register(fd, select.EPOLLIN | select.EPOLLET)
                self._known[fd] = weakref.ref(source)
        return fd

    def watch_all(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self.watch(source)


_idle: list[Watcher] = []


def borrow() -> Watcher:
    while _idle:
        with suppress(IndexError):
            watcher = _idle.pop()
            if watcher.generation == fork.current_generation():
                return watcher
    return Watcher()


def give_back(watcher: Watcher) -> None:
    if len(_idle) < 8:
        _idle.append(watcher)
