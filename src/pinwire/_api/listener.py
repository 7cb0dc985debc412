"""`listen`, and the listener that it returns."""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from types import TracebackType
from typing import Any, Self

from pinwire._api import handshake, lifetime, negotiation
from pinwire._api.address import Address, parse
from pinwire._api.arguments import Deadline
from pinwire._api.connection import Connection, from_endpoint
from pinwire._api.endpoint import Endpoint
from pinwire._api.greeter import Steps, greeter
from pinwire._api.hosts import HostAddress
from pinwire._api.readiness import Waitable, wait
from pinwire._api.watcher import Bell
from pinwire._linux import fork
from pinwire._linux.limits import explain_descriptors
from pinwire._options import Options, resolve
from pinwire.errors import ClosedError

_open_backlogs: set["Backlog"] = set()


class Backlog:
    """The part of a listener that the handshake thread holds, so that the rest can be dropped."""

    def __init__(self, address: Address | HostAddress, options: Options) -> None:
        self.address, self._options = address, options
        self.hooks: list[Callable[[], object]] = []
        self._endpoints: deque[Endpoint] = deque()
        self._generation = fork.current_generation()
        self._file: os.stat_result | None = None
        self._greeter = greeter()
        self._bell = Bell()
        self._sock: socket.socket | None = None

    def open(self) -> None:
        address, options = self.address, self._options
        try:
            _open_backlogs.add(self)
            if isinstance(address, HostAddress):
                self._sock, self.address = address.listen()
            else:
                self._sock = socket.socket(socket.AF_UNIX)
            fork.keep_from_children(self._sock.fileno())
            self._sock.setblocking(False)
            if isinstance(address, Address):
                self._file = address.listen(self._sock, open_to_all=options.authkey is not None)
            self._greeter.open(self._sock, str(self.address), self._greet)
        except BaseException:
            self.close()
            raise

    def _greet(self, sock: socket.socket) -> Steps:
        options, name = self._options, str(self.address)
        with explain_descriptors("a connection", 4):
            if isinstance(self.address, HostAddress):
                endpoint = yield from negotiation.connect(sock, options, name, "server")
            else:
                end, terms = yield from handshake.as_server(sock, options)
                with closing(end):
                    endpoint = handshake.welcome(end, options, name, terms)
        self._endpoints.append(endpoint)
        self._bell.ring()
        if self not in _open_backlogs:  # the collector has closed it, on this thread
            self._turn_away()

    def _turn_away(self) -> None:
        with suppress(IndexError):
            while True:
                self._endpoints.popleft().shut_down(False)

    def is_ready(self) -> bool:
        if self._generation != fork.current_generation():
            raise ClosedError(f"the listener at {self.address} belongs to this process's parent")
        if self not in _open_backlogs:
            raise ClosedError(f"the listener at {self.address} is closed")
        with self._greeter.guard:  # a client that has been welcomed is then in the backlog
            return bool(self._endpoints)

    def take(self) -> Connection | None:
        with suppress(IndexError):
            if self.is_ready():
                return from_endpoint(self._endpoints.popleft())
        return None

    def watch(self) -> int:
        return self._bell.watch()

    def advance(self) -> None:
        """The handshake thread does all the work."""

    def close(self) -> None:
        try:
            _open_backlogs.remove(self)
        except KeyError:
            return
        if self._generation == fork.current_generation():
            if self._file is not None and isinstance(self.address, Address):
                self.address.remove(self._file)
            if self._sock is not None:
                self._greeter.close(self._sock)
            self._bell.ring()
        if self._sock is not None:
            fork.forget(self._sock.fileno())
            self._sock.close()
        self._bell.close()
        self._turn_away()
        for hook in self.hooks[:]:
            hook()


class Listener(Waitable):
    """Takes connections at one address. Handshakes go on whether or not `accept` is waiting."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    @property
    def address(self) -> str:
        return str(self._backlog.address)

    def accept(self, timeout: float | None = None) -> Connection:
        """Returns the oldest connection that has not been accepted."""
        deadline = Deadline(timeout)
        while (connection := self._backlog.take()) is None:
            if not wait([self], deadline.left()):
                raise TimeoutError(f"nobody connected to {self.address} within {timeout} s")
        return connection

    def close(self) -> None:
        """Frees the address. Accepted connections carry on, and the others are lost."""
        self._backlog.close()

    def _ready(self) -> bool:
        return self._backlog.is_ready()

    def _source(self) -> Backlog:
        return self._backlog

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __del__(self) -> None:
        if _open_backlogs and hasattr(self, "_backlog"):
            self.close()

    def __repr__(self) -> str:
        return f"<pinwire.Listener at {self.address}>"


def listen(address: str, **options: Any) -> Listener:
    """Listens at `shm://name`, `shm:///folder/file` or `tcp://host:port`.

    The options apply to its connections.
    """
    where, settings = parse(address), resolve(options)
    negotiation.check(settings, where)
    with explain_descriptors("a listener", 5):
        # The listener comes first, so that it closes what Ctrl-C leaves half open.
        listener = Listener(backlog := Backlog(where, settings))
        backlog.open()
        return listener


def _close_all() -> None:
    for backlog in list(_open_backlogs):
        backlog.close()


lifetime.exit_hooks.append(_close_all)
