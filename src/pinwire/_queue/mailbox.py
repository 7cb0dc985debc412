"""Carries the descriptors of the shared arrays that items lend.

They wait in a socket, where they outlive their producer, one datagram for each item. Consumers
reach the socket in any order, so each peeks until it finds its own, and datagrams are dropped from
the front once their items no longer need them. A peek's offset belongs to the socket, which is why
this takes a lock: one that the kernel drops when its holder dies.
"""

import _socket
import array
import errno
import fcntl
import os
import resource
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.reduction import DupFd
from typing import Any

from pinwire._queue.descriptor import OwnedDescriptor
from pinwire._queue.items import cells
from pinwire._queue.items.shared_arrays import MAX_LOANS, Loans

SO_PEEK_OFF = 42
LOANS_CHECKED = 4  # in each put

Label = tuple[int, int]  # an item's block and tag
IsAwaited = Callable[[int, int], bool]

_LABEL, _TERMS = struct.Struct("=II"), struct.Struct("=QQII")
_MAX_DATAGRAM = _LABEL.size + MAX_LOANS * _TERMS.size
_guard = threading.RLock()  # the kernel's lock is the whole process's


class _Socket(_socket.socket):
    def __init__(self, fd: int) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)
        self.settimeout(None)  # whatever `socket.setdefaulttimeout` says

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Socket.from_copy, (DupFd(self.fileno()),)

    @staticmethod
    def from_copy(copy: Any) -> "_Socket":
        made = _Socket(copy.detach())
        os.set_inheritable(made.fileno(), False)
        return made


class Mailbox:
    def __init__(self, ends: list[_Socket] | None = None) -> None:
        self._sender, self._receiver = ends or [
            _Socket(end.detach())
            for end in _socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ]
        self._loans: deque[cells.CellLoan] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, ([self._sender, self._receiver],)

    def post(self, label: Label, loans: Loans, is_awaited: IsAwaited) -> bool:
        """Returns False if the socket is full or the kernel refuses, so the arrays need a copy."""
        self._end_loans()
        data = _LABEL.pack(*label) + b"".join(_TERMS.pack(*loan.terms) for loan in loans.made)
        fds = array.array("i", [loan.descriptor.fd for loan in loans.made])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
        try:
            self._receiver.getsockopt(socket.SOL_SOCKET, SO_PEEK_OFF)
            try:
                self._sender.sendmsg([data], rights, socket.MSG_DONTWAIT)
            except BlockingIOError:
                with self._locked(fcntl.LOCK_NB) as receiver:
                    _drop_unwanted(receiver, is_awaited)
                self._sender.sendmsg([data], rights, socket.MSG_DONTWAIT)
        except OSError as error:
            if error.errno is None:  # from a signal handler
                raise
            return False
        for loan in loans.made:
            loan.forget_descriptor()
        self._loans += loans.made
        return True

    def collect(self, label: Label, is_awaited: IsAwaited) -> list[cells.ArenaMapping]:
        """Maps the cells that an item lends."""
        with self._locked() as receiver:
            try:
                offset = 0
                while _LABEL.unpack_from(data := _peek(receiver, offset)) != label:
                    offset += len(data)
                lent = _peek_descriptors(receiver, offset)
            finally:
                _drop_unwanted(receiver, lambda *found: found != label and is_awaited(*found))
        terms = list(_TERMS.iter_unpack(data[_LABEL.size :]))
        if len(lent) < len(terms):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise OSError(
                errno.EMFILE,
                f"too many open files: an item's shared arrays need {len(terms)} more descriptors "
                f"and the limit is {limit}; raise it with ulimit -n",
            )
        return [cells.borrow(one.fd, *rest) for one, rest in zip(lent, terms, strict=True)]

    def _end_loans(self) -> None:
        """Dropping a loan lets the heap reuse a cell whose reader has died."""
        with _guard:
            for _ in range(min(len(self._loans), LOANS_CHECKED)):
                if self._loans[0].is_over():
                    self._loans.popleft()
                else:
                    self._loans.rotate(-1)

    @contextmanager
    def _locked(self, flags: int = 0) -> Iterator[_socket.socket]:
        with _guard:
            try:
                fcntl.lockf(self._receiver, fcntl.LOCK_EX | flags)
                yield self._receiver
            finally:
                fcntl.lockf(self._receiver, fcntl.LOCK_UN)


def _peek(receiver: _socket.socket, offset: int) -> bytes:
    receiver.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, offset)
    return receiver.recv(_MAX_DATAGRAM, socket.MSG_PEEK | socket.MSG_DONTWAIT)


def _peek_descriptors(receiver: _socket.socket, offset: int) -> list[OwnedDescriptor]:
    receiver.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, offset)
    flags = socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    rights = receiver.recvmsg(_MAX_DATAGRAM, socket.CMSG_SPACE(4 * MAX_LOANS), flags)[1]
    return [OwnedDescriptor(fd) for _, _, fds in rights for fd in array.array("i", fds)]


def _drop_unwanted(receiver: _socket.socket, is_awaited: IsAwaited) -> None:
    with suppress(BlockingIOError):  # it is empty
        while not is_awaited(*_LABEL.unpack_from(_peek(receiver, 0))):
            receiver.recv(1, socket.MSG_DONTWAIT)


def _in_child() -> None:
    global _guard
    _guard = threading.RLock()


os.register_at_fork(after_in_child=_in_child)
