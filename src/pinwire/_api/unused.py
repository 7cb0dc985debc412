"""An end of a pair before its first use, when it can still go to another process."""

import os
import socket
import threading
from multiprocessing.reduction import DupFd
from typing import Any

from pinwire._api.endpoint import Endpoint, prepare_process
from pinwire._options import Options
from pinwire._transport.segment import End
from pinwire._transport.shm import ShmLink
from pinwire.errors import ClosedError

unused_ends: set["Unused"] = set()
_guard = threading.RLock()


class Unused:
    def __init__(self, end: End, options: Options) -> None:
        self._end, self._options = end, options
        self.endpoint: Endpoint | None = None
        self.closed = False
        unused_ends.add(self)

    def open(self) -> Endpoint:
        """Makes this process the end's owner, if no other has used it."""
        with _guard:
            if self.endpoint is not None:
                return self.endpoint
            if self.closed:
                raise ClosedError("this end of the pair is closed")
            prepare_process()
            if not self._end.claim():
                self.close(False)
                raise ClosedError("this end of the pair belongs to the process that first used it")
            options = self._options
            name = f"end {self._end.side} of a pair"
            try:
                link = ShmLink(self._end, options.faults)
                self.endpoint = Endpoint(
                    link, options, name, options.max_queued_bytes, options.allow_pickle
                )
            finally:
                self.close(False)
            return self.endpoint

    def close(self, deliberate: bool) -> None:
        """Drops this copy. The peer sees the end close only if every copy's drop was deliberate."""
        with _guard:
            if not self.closed:
                self.closed = True
                unused_ends.discard(self)
                try:
                    if deliberate:
                        self._end.count_copies(-1)
                finally:
                    self._end.close()

    def note_copy(self) -> None:
        if not self.closed:
            self._end.count_copies(1)

    def __reduce__(self) -> tuple[Any, ...]:
        with _guard:
            if self.closed:
                raise ClosedError("this end of the pair is closed")
            copies = [DupFd(fd) for fd in (self._end.socket.fileno(), *self._end.descriptors())]
            self.note_copy()
        return _rebuild, (copies, self._end.side, self._options)


def _rebuild(copies: list[Any], side: int, options: Options) -> Unused:
    fds = [copy.detach() for copy in copies]
    for fd in fds:
        os.set_inheritable(fd, False)
    return Unused(End(socket.socket(fileno=fds[0]), fds[1], fds[2], fds[3], side), options)


def _before_fork() -> None:
    _guard.acquire()
    for unused in list(unused_ends):
        unused.note_copy()


def _in_child() -> None:
    global _guard
    _guard = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _guard.release(), after_in_child=_in_child
)
