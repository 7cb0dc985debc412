"""`tcp://` addresses: resolving, connecting and listening."""

import errno
import os
import socket
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinwire._linux import fork
from pinwire._util.deadline import Deadline
from pinwire._util.interrupts import reraise_interrupt
from pinwire._util.unpatched import Socket, select, start_thread

FORM = "tcp://host:port"
_TIMEOUT_FOR_EACH = 3.0  # seconds per address if a name has several, since one may not answer
_MAY_PASS = (
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.ENETDOWN,
    errno.ETIMEDOUT,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
)

# A connection attempt yields this to wait: a socket to become readable (or None), and a timeout.
Pause = tuple[socket.socket | None, float]


class SocketAddress(NamedTuple):
    family: int
    where: tuple[Any, ...]


@dataclass(frozen=True)
class HostAddress:
    host: str
    port: int

    @classmethod
    def parse(cls, address: str, rest: str) -> "HostAddress":
        host, colon, port = rest.rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        host = host[1:-1] if bracketed else host
        if not (
            colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536
        ):
            problem = "it needs a port from 0 to 65535"
        elif not host or host == "*":
            problem = "it needs a host; to listen on every interface, say 0.0.0.0 or [::]"
        elif bracketed != (":" in host):
            problem = "an IPv6 address, and nothing else, goes in brackets"
        elif not _is_host(host):
            problem = f"{host!r} is no host name or IP address"
        else:
            return cls(host, int(port))
        raise ValueError(f"{address!r} is not of the form {FORM}: {problem}")

    def __str__(self) -> str:
        return f"tcp://{join(self.host, self.port)}"

    def listen(self) -> tuple[socket.socket, "HostAddress"]:
        """Listens at the host's first local address. Returns the socket and its bound address."""
        try:
            *others, last = self._places(0)
            for candidate in others:
                try:
                    return self._listen_at(candidate)
                except OSError as error:
                    reraise_interrupt(error)
                    if error.errno not in _MAY_PASS:
                        raise
            return self._listen_at(last)
        except OSError as error:
            reraise_interrupt(error)
            causes: dict[int | None, str] = {
                errno.EADDRINUSE: "another listener has it",
                errno.EADDRNOTAVAIL: "no interface of this host has that address",
            }
            cause = causes.get(error.errno, error.strerror)
            raise type(error)(error.errno, f"cannot listen at {self}: {cause}") from None

    def dial(self, deadline: Deadline) -> Generator[Pause, None, socket.socket]:
        """Connects without blocking. A ConnectionError means that another try may succeed."""
        *others, last = yield from self._look_up(deadline)
        for candidate in others:
            with suppress(ConnectionError):
                return (yield from _dial(candidate, Deadline(deadline.at_most(_TIMEOUT_FOR_EACH))))
        return (yield from _dial(last, deadline))

    def _listen_at(self, candidate: SocketAddress) -> tuple[socket.socket, "HostAddress"]:
        sock = Socket(candidate.family)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for a restart
            sock.bind(candidate.where)
            sock.listen(socket.SOMAXCONN)
        except BaseException:
            sock.close()
            raise
        return sock, HostAddress(self.host, sock.getsockname()[1])

    def _places(self, flags: int) -> list[SocketAddress]:
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM, flags=flags)
        return list(dict.fromkeys(SocketAddress(family, where) for family, _, _, _, where in found))

    def _look_up(self, deadline: Deadline) -> Generator[Pause, None, list[SocketAddress]]:
        """Resolves the host, on a thread for a name: the resolver ignores timeouts and signals."""
        with suppress(socket.gaierror):
            return self._places(socket.AI_NUMERICHOST)
        answers: list[list[SocketAddress] | Exception] = []

        def ask() -> None:
            try:
                answers.append(self._places(0))
            except Exception as error:
                answers.append(error)

        start_thread(ask, "pinwire-lookup")
        delay = 0.0005
        while not answers:
            if deadline.left() == 0:
                raise ConnectionError(f"the look-up of {self.host} has not finished")
            yield None, deadline.at_most(delay)
            delay = min(2 * delay, 0.02)
        (answer,) = answers
        if isinstance(answer, socket.gaierror) and answer.errno == socket.EAI_AGAIN:
            raise ConnectionError(f"cannot look up {self.host}: {answer.strerror}")
        if isinstance(answer, Exception):
            raise answer
        return answer


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_host(host: str) -> bool:
    try:
        host.encode("idna")
        if ":" in host:
            socket.inet_pton(socket.AF_INET6, host.partition("%")[0])
    except (ValueError, OSError) as error:
        reraise_interrupt(error)
        return False
    return all(letter.isalnum() or letter in ".-_:%" for letter in host)


def _dial(candidate: SocketAddress, deadline: Deadline) -> Generator[Pause, None, socket.socket]:
    sock = None
    try:
        sock = Socket(candidate.family)
        fork.close_on_fork(sock.fileno())
        sock.setblocking(False)
        with suppress(BlockingIOError):
            sock.connect(candidate.where)
        poller = select.poll()
        poller.register(sock, select.POLLOUT)
        while not poller.poll(0):
            if deadline.left() == 0:
                raise ConnectionError("the host does not answer")
            yield sock, deadline.at_most(0.05)  # the listener's first bytes end the wait early
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        if sock.getsockname() == candidate.where:  # the socket has connected to itself
            raise ConnectionRefusedError
    except BaseException as error:
        if sock is not None:
            fork.forget(sock.fileno())
            sock.close()
        if isinstance(error, OSError) and error.errno in _MAY_PASS:
            raise ConnectionError(error.strerror) from None
        raise
    return sock
