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

HANDSHAKE_TIMEOUT = 10.0  # seconds of waiting for a client, which leaves out the listener's delays
MAX_PENDING = 512  # above it, the oldest handshake is dropped; an honest client tries again
_RETRY = 0.05  # seconds until accept is tried again, as after running out of descriptors
_TICK = 0.5  # seconds between looks at the deadlines

Steps = Generator[float | None, None, None]


class _Listening(NamedTuple):
    sock: socket.socket
    name: str
    greet: Callable[[socket.socket], Steps]


class _Client(NamedTuple):
    sock: socket.socket
    listening: _Listening
    steps: Steps
    deadline: float  # on the clock `Acceptor._waited`


class Acceptor:
    def __init__(self) -> None:
        # Held while the thread works, so that a listener is closed between two of its steps.
        self._guard = RLock()
        self._epoll = select.epoll()
        fork.close_on_fork(self._epoll.fileno())
        self._listening: dict[int, _Listening] = {}
        self._clients: dict[int, _Client] = {}  # oldest first
        self._stuck: set[int] = set()
        self._waited = 0.0  # the seconds for which the thread has had nothing to do
        self._thread_id = 0
        start_thread(self._run, "pinwire-listen")

    def open(self, sock: socket.socket, name: str, greet: Callable[[socket.socket], Steps]) -> None:
        with self._guard:
            self._listening[sock.fileno()] = _Listening(sock, name, greet)
            self._epoll.register(sock, select.EPOLLIN | select.EPOLLET)

    def close(self, sock: socket.socket) -> None:
        with self._guard:
            if self._listening.pop(sock.fileno(), None) is not None:
                self._epoll.unregister(sock)
            # The garbage collector may close a listener on our own thread, in the middle of a step.
            if threading.get_native_id() != self._thread_id:
                self._dismiss_orphans()

    def _run(self) -> None:
        self._thread_id = threading.get_native_id()
        while True:
            timeout = _RETRY if self._stuck else _TICK if self._clients else None
            start = time.monotonic()
            events = self._epoll.poll(timeout)
            # Any time beyond the timeout went on waiting for the GIL, which is no client's fault.
            self._waited += min(time.monotonic() - start, timeout or 0)
            with self._guard:
                retries, self._stuck = self._stuck, set()
                for fd in [*retries, *(fd for fd, _ in events)]:
                    if fd in self._listening:
                        self._admit(fd, fd not in retries)
                    elif fd in self._clients:
                        self._step(fd)
                self._dismiss_orphans()
                self._dismiss_stale()

    def _admit(self, listening_fd: int, may_warn: bool) -> None:
        while listening := self._listening.get(listening_fd):
            try:
                with explain_descriptors("a connection", 5):
                    sock, _ = listening.sock.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if may_warn:
                    log.warning("%s cannot take a connection yet: %s", listening.name, error)
                self._stuck.add(listening_fd)
                return
            fd = fork.close_on_fork(sock.fileno())
            sock.setblocking(False)
            deadline = self._waited + HANDSHAKE_TIMEOUT
            self._clients[fd] = _Client(sock, listening, listening.greet(sock), deadline)
            self._step(fd)
            self._dismiss_stale()

    def _step(self, fd: int) -> None:
        client = self._clients[fd]
        try:
            # The socket is in the epoll set only between steps, as the last step hands it over.
            self._unregister(fd)
            next(client.steps)
            self._epoll.register(fd, select.EPOLLIN)
            return
        except StopIteration:
            pass
        except Exception as error:
            report = log.debug if isinstance(error, ConnectionError) else log.warning
            report("%s refused a connection: %s", client.listening.name, error)
        self._dismiss(fd)

    def _dismiss_orphans(self) -> None:
        for fd, client in list(self._clients.items()):
            if self._listening.get(client.listening.sock.fileno()) is not client.listening:
                self._dismiss(fd)

    def _dismiss_stale(self) -> None:
        while self._clients:
            fd, oldest = next(iter(self._clients.items()))
            if len(self._clients) <= MAX_PENDING and oldest.deadline > self._waited:
                return
            self._dismiss(fd)

    def _dismiss(self, fd: int) -> None:
        client = self._clients.pop(fd, None)
        if client is None:
            return
        if client.sock.fileno() >= 0:
            self._unregister(fd)
        client.steps.close()
        fork.forget(client.sock.fileno())
        client.sock.close()

    def _unregister(self, fd: int) -> None:
        with suppress(FileNotFoundError):
            self._epoll.unregister(fd)


_acceptor = fork.PerProcess(Acceptor)


def shared_acceptor() -> Acceptor:
    return _acceptor.get()
