"""`connect` and `pair`."""

import math
import select
import socket
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from pinwire._api import handshake, negotiation
from pinwire._api.address import Address, parse
from pinwire._api.arguments import Deadline
from pinwire._api.connection import Connection, from_endpoint, from_unused
from pinwire._api.endpoint import Endpoint
from pinwire._api.hosts import HostAddress, Pause
from pinwire._api.unused import Unused
from pinwire._linux import fork
from pinwire._linux.limits import explain_descriptors
from pinwire._options import Options, resolve
from pinwire._transport.segment import create_pair
from pinwire.errors import AuthError, ProtocolError, UnavailableError

_LEAST_FOR_HANDSHAKE = 0.1  # a timeout of 0 still reaches a listener that is up


def pair(**options: Any) -> tuple[Connection, Connection]:
    """Two connected ends. An unused one can go to another process, like an end of a Pipe."""
    settings = resolve(options)
    negotiation.check(settings, None)
    with explain_descriptors("a pair", 8):
        first, second = create_pair()
    return from_unused(Unused(first, settings)), from_unused(Unused(second, settings))


def connect(address: str, *, timeout: float | None = 30.0, **options: Any) -> Connection:
    """Connects to a listener, trying again until it is up or `timeout` seconds have passed."""
    with closing(attempts(address, timeout, resolve(options))) as steps:
        while True:
            try:
                sock, seconds = next(steps)
            except StopIteration as done:
                connection: Connection = done.value
                return connection
            if sock is None:
                time.sleep(seconds)
            else:
                poller = select.poll()
                poller.register(sock, select.POLLIN)
                poller.poll(math.ceil(seconds * 1000))


def attempts(
    address: str, timeout: float | None, options: Options
) -> Generator[Pause, None, Connection]:
    where, deadline, delay = parse(address), Deadline(timeout), 0.001
    negotiation.check(options, where)
    if isinstance(where, HostAddress) and where.port == 0:
        raise ValueError(f"cannot connect to {where}: use the port in the listener's address")
    while True:
        try:
            with explain_descriptors("a connection", 5):
                return (yield from _attempt(where, options, deadline))
        except (FileNotFoundError, ConnectionRefusedError):
            cause = "nothing listens there"
        except (ConnectionError, BlockingIOError, _StalledError) as error:
            cause = str(error)
        except (AuthError, ProtocolError, UnavailableError) as error:
            raise type(error)(f"cannot connect to {where}: {error}") from None
        except OSError as error:
            kind = socket.gaierror if isinstance(error, socket.gaierror) else OSError
            raise kind(error.errno, f"cannot connect to {where}: {error.strerror}") from None
        if deadline.left() == 0:
            raise TimeoutError(f"could not connect to {where} within {timeout} s: {cause}")
        yield None, deadline.at_most(delay)
        delay = min(2 * delay, 0.05)


class _StalledError(Exception):
    pass


def _attempt(
    where: Address | HostAddress, options: Options, deadline: Deadline
) -> Generator[Pause, None, Connection]:
    if deadline.left() == 0:
        deadline = Deadline(_LEAST_FOR_HANDSHAKE)
    if isinstance(where, HostAddress):
        sock = yield from where.dial(deadline)
        steps = negotiation.connect(sock, options, str(where), "client")
    else:
        sock = socket.socket(socket.AF_UNIX)
        steps = _shake_hands(sock, where, options)
    try:
        with closing(steps):
            while True:
                try:
                    next(steps)
                except StopIteration as done:
                    return from_endpoint(done.value)
                if deadline.left() == 0:
                    raise _StalledError("the listener does not answer")
                yield sock, deadline.at_most(0.1)
    finally:
        fork.forget(sock.fileno())
        sock.close()


def _shake_hands(
    sock: socket.socket, where: Address, options: Options
) -> Generator[None, None, Endpoint]:
    fork.keep_from_children(sock.fileno())
    sock.setblocking(False)
    try:
        where.connect(sock)
    except PermissionError:
        raise AuthError("permission denied") from None
    return (yield from handshake.as_client(sock, options, str(where)))
