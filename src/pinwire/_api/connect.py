"""`connect`."""

import math
import socket
import time
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Unpack

from pinwire._api.connection import Connection, from_link
from pinwire._linux import fork
from pinwire._options import Keywords, Options, resolve
from pinwire._util.deadline import Deadline, Timeout, seconds_in
from pinwire._util.fd_limit import explain_descriptors
from pinwire._util.interrupts import reraise_interrupt
from pinwire._util.unpatched import Socket, select
from pinwire._wireup import handshake, negotiation
from pinwire._wireup.tcp_address import HostAddress, Pause
from pinwire._wireup.unix_address import Address, Where, parse
from pinwire.errors import AuthError, ProtocolError, UnavailableError

_MIN_FOR_HANDSHAKE = 0.1  # a timeout of 0 still reaches a listener that is up


def connect(
    address: Where, *, timeout: Timeout = 30.0, name: str | None = None, **options: Unpack[Keywords]
) -> Connection:
    """Connects to a listener, trying again until it is up or `timeout` seconds have passed.

    Error messages refer to the connection by `name`, or else by the address.
    """
    with closing(attempts(address, timeout, resolve(options, name))) as steps:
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
    address: Where, timeout: Timeout, options: Options
) -> Generator[Pause, None, Connection]:
    where, deadline, delay = parse(address), Deadline(timeout), 0.001
    negotiation.check(options, where)
    if isinstance(where, HostAddress) and where.port == 0:
        raise ValueError(f"cannot connect to {where}: use the port in the listener's address")
    while True:
        try:
            with explain_descriptors("a connection", 5):
                return (yield from attempt(where, options, deadline))
        except (FileNotFoundError, ConnectionRefusedError):
            cause = "nothing listens there"
        except (ConnectionError, BlockingIOError, StalledError) as error:
            cause = str(error)
        except (AuthError, ProtocolError, UnavailableError) as error:
            raise type(error)(f"cannot connect to {where}: {error}") from None
        except OSError as error:
            reraise_interrupt(error)
            kind = socket.gaierror if isinstance(error, socket.gaierror) else OSError
            raise kind(error.errno, f"cannot connect to {where}: {error.strerror}") from None
        if deadline.left() == 0:
            raise TimeoutError(
                f"could not connect to {where} within {seconds_in(timeout)} s: {cause}"
            )
        yield None, deadline.at_most(delay)
        delay = min(2 * delay, 0.05)


class StalledError(Exception):
    """The listener's host has taken the connection, but the listener has not answered in time."""


def attempt(
    where: Address | HostAddress, options: Options, deadline: Deadline
) -> Generator[Pause, None, Connection]:
    if deadline.left() == 0:
        deadline = Deadline(_MIN_FOR_HANDSHAKE)
    adopt = partial(from_link, options, str(where))
    if isinstance(where, HostAddress):
        sock = yield from where.dial(deadline)
        steps = negotiation.connect(sock, options, str(where), "client", adopt)
    else:
        sock = Socket(socket.AF_UNIX)
        steps = _shake_hands(sock, where, options, adopt)
    try:
        with closing(steps):
            while True:
                try:
                    pause = next(steps)
                except StopIteration as done:
                    return done.value  # type: ignore[no-any-return]
                if deadline.left() == 0:
                    raise StalledError("the listener does not answer")
                yield (None, pause) if pause else (sock, deadline.at_most(0.1))
    finally:
        fork.forget(sock.fileno())
        sock.close()


def _shake_hands(
    sock: socket.socket, where: Address, options: Options, adopt: handshake.Adopt[Connection]
) -> Generator[None, None, Connection]:
    fork.close_on_fork(sock.fileno())
    sock.setblocking(False)
    try:
        where.connect(sock)
    except PermissionError:
        raise AuthError("permission denied") from None
    return (yield from handshake.as_client(sock, options, str(where), adopt))
