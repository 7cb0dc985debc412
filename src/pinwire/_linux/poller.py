"""Sleeps until any of many sources has news."""

import errno
import os
import weakref
from typing import Protocol

from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.unpatched import select


class Pollable(Protocol):
    def watch(self) -> int:
        """Returns a descriptor that is signalled at the next news, or -1 once there can be none."""


class EventFd:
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


class Poller:
    """Bells are edge-triggered and never emptied, so any number of watchers can share one.

    A source stays registered after a wait, which saves the system calls of the next one.
    """

    def __init__(self) -> None:
        with explain_descriptors("waiting", 1):
            self.epoll = select.epoll()
        self._known: dict[int, weakref.ref[Pollable]] = {}

    def watch(self, source: Pollable) -> int:
        fd = source.watch()
        known = self._known.get(fd)
        if fd >= 0 and (known is None or known() is not source):
            try:
                self.epoll.register(fd, select.EPOLLIN | select.EPOLLET)
            except FileExistsError:
                pass  # an interrupt came between an earlier call and its record
            except OSError as error:
                if error.errno is None:
                    raise  # from a signal handler
                if source.watch() != fd:
                    return -1  # another thread has just closed it
                hint = "; raise fs.epoll.max_user_watches" * (error.errno == errno.ENOSPC)
                text = f"cannot wait: epoll_ctl failed with {error.strerror!r}{hint}"
                raise OSError(error.errno, text) from None
            self._known[fd] = weakref.ref(source)
        return fd
