"""An end of a pair before its first use, when it can still go to another process."""

import errno
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.reduction import DupFd
from typing import Any

from pinwire._api.endpoint import Endpoint, adopt
from pinwire._codec.key_path import UnsendableError
from pinwire._codec.values.attachments import DescriptorLimitError
from pinwire._linux import fork
from pinwire._options import FIELDS, Options, resolve
from pinwire._protocol.progress import reaper
from pinwire._protocol.progress.thread import prepare_process
from pinwire._transport.shm.segment import End, create_pair
from pinwire._util.fd_limit import explain_descriptors, too_many_files
from pinwire._util.interrupts import reraise_interrupt
from pinwire._util.locks import call_locked
from pinwire._util.unpatched import RLock, Socket
from pinwire.errors import ClosedError, ProtocolError

unused_ends: set["PairEnd"] = set()
_SENT_OPTIONS = [name for name in FIELDS if name not in ("authkey", "faults")]
_guard = RLock()
_forker = _parent = -1  # the process that is forking, and the one that this was forked from
# Maps each inherited copy of a parent's end to the endpoint of the other end, which is in use here.
_inherited: dict["PairEnd", Endpoint] = {}


class PairEnd:
    def __init__(self, end: End, options: Options) -> None:
        self._end, self._options = end, options
        self.endpoint: Endpoint | None = None
        self.closed = False
        self._creator = 0  # the creator's pid, or 0 if this end was unpickled
        self._other: Callable[[], PairEnd | None] = lambda: None
        unused_ends.add(self)

    def open(self) -> Endpoint:
        """Makes this process the end's owner, if no other has used it.

        After an interrupt, the next call resumes where this one stopped.
        """
        return call_locked(_guard, self._open)

    def _open(self) -> Endpoint:
        if self.endpoint is None and not self.closed:
            prepare_process()
            if not self._end.claim():
                self.close(False)
                raise ClosedError("this end of the pair belongs to the process that first used it")
            try:
                adopt(self, self._end, self._options, self.label)
            except Exception as error:
                reraise_interrupt(error)
                self.close(False)
                raise
        if self.endpoint is None:
            raise ClosedError("this end of the pair is closed")
        if not self.closed:
            other = self._other()
            if other is not None and not other.closed and self._creator == _parent:
                _inherited[other] = self.endpoint
                reaper.watch_parent(_parent)
            self.close(False)
            self.endpoint.announce()
        return self.endpoint

    @property
    def label(self) -> str:
        return self._options.name or f"end {self._end.side} of a pair"

    def close(self, deliberate: bool) -> None:
        """Drops this copy. The peer sees the end close only if every copy's drop was deliberate."""
        call_locked(_guard, self._close, deliberate)

    def _close(self, deliberate: bool) -> None:
        if not self.closed:
            self.closed = True
            if deliberate:
                self._end.count_copies(-1)
            if deliberate and self._creator == os.getpid():
                self._end.leave()
        self._end.close()  # repeated, in case an interrupt cut the last call short
        unused_ends.discard(self)

    def note_copy(self) -> None:
        if not self.closed:
            self._end.count_copies(1)

    def __reduce__(self) -> tuple[Any, ...]:
        with _guard:
            if self.closed:
                raise ClosedError("this end of the pair is closed")
            copies = [DupFd(fd) for fd in _descriptors_of(self._end)]
            self.note_copy()
        return _rebuild, (copies, self._end.side, self._options)


class SentEnd:
    """A copy of an unused end, which a message holds until its descriptors have been passed."""

    is_sent, _owner = False, -1

    def __init__(self, end: End, options: Options) -> None:
        with explain_descriptors("sending an end of a pair", 4):
            self._end = _duplicate(_descriptors_of(end), end.side)
        self.descriptors = [fork.close_on_fork(fd) for fd in _descriptors_of(self._end)]
        settings = {name: getattr(options, name) for name in _SENT_OPTIONS}
        self.state: list[Any] = [end.side, settings, options.name]
        self._end.count_copies(1)
        self._owner = fork.current_generation()

    def __del__(self) -> None:
        if not self.is_sent and self._owner == fork.current_generation():
            self._end.count_copies(-1)


def export(unused: PairEnd | None, may_pickle: bool) -> SentEnd:
    return call_locked(_guard, _export, unused, may_pickle)


def _export(unused: PairEnd | None, may_pickle: bool) -> SentEnd:
    if unused is None or unused.endpoint is not None:
        raise UnsendableError("a connection in use; only an unused end of pair() can be sent")
    if unused.closed:
        raise UnsendableError("a closed end of a pair")
    if unused._options.allow_pickle and not may_pickle:
        raise UnsendableError("an end that allows pickle, which this connection does not")
    return SentEnd(unused._end, unused._options)


def rebuild(state: Any, descriptors: list[int], may_pickle: bool) -> PairEnd:
    """Makes an end from a peer's `SentEnd`. Raises ValueError or TypeError if that is malformed."""
    side, settings, name = state
    if len(descriptors) != 4 or side not in (0, 1) or set(settings) != set(_SENT_OPTIONS):
        raise ValueError
    options = resolve(dict(settings), name)
    if options.allow_pickle and not may_pickle:
        raise ValueError  # or the peer could have this process unpickle after all
    try:
        end = _duplicate(descriptors, side)
        if end.socket.family != socket.AF_UNIX:
            raise ValueError
        for fd in end.event_fd, end.peer_event_fd:
            os.set_blocking(fd, False)
        end.count_copies(0)  # this maps the segment, and so checks its size and seals
    except (OSError, ProtocolError) as error:
        reraise_interrupt(error)
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            text = too_many_files("the end of a pair in this message", 4)
            raise DescriptorLimitError(error.errno, text) from None
        raise ValueError from None
    return PairEnd(end, options)


def _descriptors_of(end: End) -> list[int]:
    return [end.socket.fileno(), *end.descriptors()]


def _duplicate(descriptors: list[int], side: int) -> End:
    with ExitStack() as undo:
        fds = []
        for fd in descriptors:
            fds.append(os.dup(fd))
            undo.callback(os.close, fds[-1])
        sock = Socket(fileno=fds[0])
        undo.pop_all()
    return End(sock, fds[1], fds[2], fds[3], side)


def new_pair(options: Options) -> tuple[PairEnd, PairEnd]:
    first, second = (PairEnd(end, options) for end in create_pair())
    first._other, second._other = weakref.ref(second), weakref.ref(first)
    first._creator = second._creator = os.getpid()
    return first, second


def _drop_ends_of_a_dead_parent() -> None:
    """A forked child's copy of its parent's end would hide the parent's death from the child."""
    if not _inherited or os.getppid() == _parent:
        return
    with _guard:
        for other, endpoint in list(_inherited.items()):
            if other.closed or endpoint.closed or other._end.was_left:
                del _inherited[other]
            elif endpoint.is_awaited or not endpoint.idle:
                other.close(False)
        if not _inherited:
            reaper.watch_parent(0)


def _rebuild(copies: list[Any], side: int, options: Options) -> PairEnd:
    fds = [copy.detach() for copy in copies]
    for fd in fds:
        os.set_inheritable(fd, False)
    return PairEnd(End(Socket(fileno=fds[0]), fds[1], fds[2], fds[3], side), options)


def _before_fork() -> None:
    global _forker
    _guard.acquire()
    _forker = os.getpid()
    for unused in list(unused_ends):
        unused.note_copy()


def _in_child() -> None:
    global _guard, _parent
    _guard, _parent = RLock(), _forker
    _inherited.clear()


reaper.on_call(_drop_ends_of_a_dead_parent)
os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _guard.release(), after_in_child=_in_child
)
