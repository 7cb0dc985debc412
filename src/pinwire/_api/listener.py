"""`listen`, and the listener that it returns."""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from types import TracebackType
from typing import Self, Unpack

from pinwire._api import shutdown
from pinwire._api.connection import Connection, from_link
from pinwire._api.wait import Waitable, wait
from pinwire._linux import fork
from pinwire._linux.poller import EventFd
from pinwire._options import Keywords, Options, resolve
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.interrupts import suppress
from pinwire._util.locks import call_locked
from pinwire._util.unpatched import RLock, Socket
from pinwire._wireup import handshake, negotiation
from pinwire._wireup.acceptor import Steps, shared_acceptor
from pinwire._wireup.tcp_address import HostAddress
from pinwire._wireup.unix_address import Address, Where, parse
from pinwire.errors import ClosedError

_open_backlogs: set["Backlog"] = set()


class Backlog:
    """The state that the handshake thread holds, kept apart so that a Listener can be collected."""

    def __init__(self, address: Address | HostAddress, options: Options) -> None:
        self.address, self._options = address, options
        self.hooks: list[Callable[[], object]] = []
        self._connections: deque[Connection] = deque()
        # Held from the last step of a handshake until its connection is listed. The client's
        # `connect` may return in between, and then `accept(0)` must find it.
        self._welcoming = RLock()
        self._ready_fd: EventFd | None = None  # what `fileno` gives
        self._ready_guard = RLock()
        self._generation = fork.current_generation()
        self._file: os.stat_result | None = None
        self._acceptor = shared_acceptor()
        self._event_fd = EventFd()
        self._sock: socket.socket | None = None

    def open(self) -> None:
        address, options = self.address, self._options
        try:
            _open_backlogs.add(self)
            if isinstance(address, HostAddress):
                self._sock, self.address = address.listen()
            else:
                self._sock = Socket(socket.AF_UNIX)
            fork.close_on_fork(self._sock.fileno())
            self._sock.setblocking(False)
            if isinstance(address, Address):
                self._file = address.listen(self._sock, open_to_all=options.authkey is not None)
            self._acceptor.open(self._sock, str(self.address), self._greet)
        except BaseException:
            self.close()
            raise

    def _greet(self, sock: socket.socket) -> Steps:
        options, name = self._options, str(self.address)
        adopt = partial(from_link, options, name)
        with explain_descriptors("a connection", 4), ExitStack() as last_step:

            def begin_welcome() -> None:
                last_step.enter_context(self._welcoming)

            if isinstance(self.address, HostAddress):
                new = yield from negotiation.connect(
                    sock, options, name, "server", adopt, begin_welcome
                )
            else:
                end, terms = yield from handshake.as_server(sock, options)
                with closing(end):
                    begin_welcome()
                    new = handshake.welcome(end, options, name, terms, adopt)
            self._connections.append(new)
        self._event_fd.ring()
        self._update_ready_fd()
        if self not in _open_backlogs:  # a garbage collection on this thread has closed it
            self._turn_away()

    def _turn_away(self) -> None:
        with suppress(IndexError):
            while True:
                self._connections.popleft()._abort()

    def is_ready(self) -> bool:
        if self._generation != fork.current_generation():
            raise ClosedError(f"the listener at {self.address} belongs to this process's parent")
        if self not in _open_backlogs:
            raise ClosedError(f"the listener at {self.address} is closed")
        return call_locked(self._welcoming, bool, self._connections)

    def fileno(self) -> int:
        self.is_ready()
        with explain_descriptors("a listener's fileno", 1):
            return call_locked(self._ready_guard, self._open_ready_fd)

    def _open_ready_fd(self) -> int:
        self._ready_fd = self._ready_fd or EventFd()
        self._update_ready_fd()
        return self._ready_fd.watch()

    def _update_ready_fd(self) -> None:
        if self._ready_fd is not None:
            call_locked(self._ready_guard, self._set_ready_fd, self._ready_fd)

    def _set_ready_fd(self, ready_fd: EventFd) -> None:
        if self._connections or self not in _open_backlogs:
            ready_fd.ring()
        else:
            ready_fd.clear()

    def take(self, taken: list[Connection]) -> bool:
        """Moves the oldest connection to `taken`, in one step that no signal handler can split."""
        if self.is_ready():
            with suppress(IndexError):
                taken += map(deque.popleft, [self._connections])
            self._update_ready_fd()
        return bool(taken)

    def put_back(self, taken: list[Connection]) -> None:
        self._connections.extendleft(taken)
        if taken:
            self._event_fd.ring()
            self._update_ready_fd()

    def timed_out(self, timeout: Timeout) -> TimeoutError:
        label = f"{self._options.name!r} at " if self._options.name else ""
        return TimeoutError(
            f"nobody connected to {label}{self.address} within {seconds_in(timeout)} s"
        )

    def watch(self) -> int:
        return self._event_fd.watch()

    def advance(self) -> None:
        """Does nothing, because the handshake thread does all the work."""

    def close(self) -> None:
        try:
            _open_backlogs.remove(self)
        except KeyError:
            return
        if self._generation == fork.current_generation():
            if self._file is not None and isinstance(self.address, Address):
                self.address.remove(self._file)
            if self._sock is not None:
                self._acceptor.close(self._sock)
            self._event_fd.ring()
            self._update_ready_fd()
        if self._ready_fd is not None:
            self._ready_fd.close()
        if self._sock is not None:
            fork.forget(self._sock.fileno())
            self._sock.close()
        self._event_fd.close()
        self._turn_away()
        for hook in self.hooks[:]:
            hook()


class Listener(Waitable):
    """Takes connections at one address. Handshakes go on whether or not `accept` is waiting."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    @property
    def address(self) -> str:
        """The address to pass to `connect`. For port 0, it has the port that was chosen."""
        return str(self._backlog.address)

    def accept(self, timeout: Timeout = None) -> Connection:
        """Returns the oldest connection that has not been accepted."""
        deadline = Deadline(timeout)
        taken: list[Connection] = []
        try:
            while not self._backlog.take(taken):
                if not wait([self], deadline.left()):
                    raise self._backlog.timed_out(timeout)
            return taken[0]
        except BaseException:
            self._backlog.put_back(taken)
            raise

    def fileno(self) -> int:
        """A descriptor that is readable while `accept` would not wait. Use it only for waiting."""
        return self._backlog.fileno()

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


def listen(address: Where, *, name: str | None = None, **options: Unpack[Keywords]) -> Listener:
    """Listens at `shm://name`, `shm:///folder/file` or `tcp://host:port`.

    A `Path` stands for a socket file, and `(host, port)` for TCP. The name and the options apply
    to its connections.
    """
    where, settings = parse(address), resolve(options, name)
    negotiation.check(settings, where)
    with explain_descriptors("a listener", 5):
        # Create the listener first, so that its finaliser closes whatever Ctrl-C leaves half open.
        listener = Listener(backlog := Backlog(where, settings))
        backlog.open()
        return listener


def _close_all() -> None:
    for backlog in list(_open_backlogs):
        backlog.close()


shutdown.exit_hooks.append(_close_all)
