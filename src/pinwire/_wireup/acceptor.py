"""The thread that takes every listener's new sockets through the handshake."""

import socket
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from pinwire._linux import fork
from pinwire._log import log
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.unpatched import RLock, select, start_thread

HANDSHAKE_TIMEOUT = 10.0
MOST_PENDING = 512  # above it, the oldest handshake is dropped; an honest client tries again
_RETRY = 0.05  # after running out of descriptors

Steps = Generator[float | None, None, None]


class _Door(NamedTuple):
    sock: socket.socket
    name: str
    greet: Callable[[socket.socket], Steps]


class _Visitor(NamedTuple):
    sock: socket.socket
    door: _Door
    steps: Steps
    deadline: float


class Greeter:
    def __init__(self) -> None:
        # Held while the thread works, so that a listener is closed between two of its steps.
        self._guard = RLock()
        self._epoll = select.epoll()
        fork.keep_from_children(self._epoll.fileno())
        self._doors: dict[int, _Door] = {}
        self._visitors: dict[int, _Visitor] = {}  # oldest first
        self._stuck: set[int] = set()
        self._thread_id = 0
        start_thread(self._run, "pinwire-listen")

    def open(self, sock: socket.socket, name: str, greet: Callable[[socket.socket], Steps]) -> None:
        with self._guard:
            self._doors[sock.fileno()] = _Door(sock, name, greet)
            self._epoll.register(sock, select.EPOLLIN | select.EPOLLET)

    def close(self, sock: socket.socket) -> None:
        with self._guard:
            if self._doors.pop(sock.fileno(), None) is not None:
                self._epoll.unregister(sock)
            # The collector may close a listener on our own thread, in the midst of a step.
            if threading.get_native_id() != self._thread_id:
                self._dismiss_orphans()

    def _run(self) -> None:
        self._thread_id = threading.get_native_id()
        while True:
            timeout = _RETRY if self._stuck else 1.0 if self._visitors else None
            events = self._epoll.poll(timeout)
            with self._guard:
                retries, self._stuck = self._stuck, set()
                for fd in [*retries, *(fd for fd, _ in events)]:
                    if fd in self._doors:
                        self._admit(fd, fd not in retries)
                    elif fd in self._visitors:
                        self._step(fd)
                self._dismiss_orphans()
                self._dismiss_stale()

    def _admit(self, door_fd: int, may_warn: bool) -> None:
        while door := self._doors.get(door_fd):
            try:
                with explain_descriptors("a connection", 5):
                    sock, _ = door.sock.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if may_warn:
                    log.warning("%s cannot take a connection yet: %s", door.name, error)
                self._stuck.add(door_fd)
                return
            fd = fork.keep_from_children(sock.fileno())
            sock.setblocking(False)
            deadline = time.monotonic() + HANDSHAKE_TIMEOUT
            self._visitors[fd] = _Visitor(sock, door, door.greet(sock), deadline)
            self._step(fd)
            self._dismiss_stale()

    def _step(self, fd: int) -> None:
        visitor = self._visitors[fd]
        try:
            # Registered only while it waits, as the last step hands the descriptor on.
            self._unregister(fd)
            next(visitor.steps)
            self._epoll.register(fd, select.EPOLLIN)
            return
        except StopIteration:
            pass
        except Exception as error:
            report = log.debug if isinstance(error, ConnectionError) else log.warning
            report("%s refused a connection: %s", visitor.door.name, error)
        self._dismiss(fd)

    def _dismiss_orphans(self) -> None:
        for fd, visitor in list(self._visitors.items()):
            if self._doors.get(visitor.door.sock.fileno()) is not visitor.door:
                self._dismiss(fd)

    def _dismiss_stale(self) -> None:
        while self._visitors:
            fd, oldest = next(iter(self._visitors.items()))
            if len(self._visitors) <= MOST_PENDING and oldest.deadline > time.monotonic():
                return
            self._dismiss(fd)

    def _dismiss(self, fd: int) -> None:
        visitor = self._visitors.pop(fd, None)
        if visitor is None:
            return
        if visitor.sock.fileno() >= 0:
            self._unregister(fd)
        visitor.steps.close()
        fork.forget(visitor.sock.fileno())
        visitor.sock.close()

    def _unregister(self, fd: int) -> None:
        with suppress(FileNotFoundError):
            self._epoll.unregister(fd)


_greeters: dict[int, Greeter] = {}  # by fork generation
_guards: dict[int, RLock] = {}


def greeter() -> Greeter:
    generation = fork.current_generation()
    with _guards.setdefault(generation, RLock()):
        if generation not in _greeters:
            _greeters[generation] = Greeter()
        return _greeters[generation]
