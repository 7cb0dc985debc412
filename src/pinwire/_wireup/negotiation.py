"""The handshake at a `tcp://` address: authentication, encryption, and the choice of transport."""

import os
import socket
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial

from pinwire._linux import fork
from pinwire._log import log
from pinwire._options import Options, check_local
from pinwire._protocol.progress.thread import prepare_process
from pinwire._transport.link import Link
from pinwire._transport.tcp import SocketLink
from pinwire._util.interrupts import suppress
from pinwire._wireup import encryption, handshake, over_fabric, over_shm, tcp_address
from pinwire._wireup.control import Exchange, LinkOrReason, Step
from pinwire._wireup.unix_address import Address
from pinwire.errors import AuthError, UnavailableError

_token = fork.PerProcess(lambda: os.urandom(16).hex())  # identifies this process


class _Transports(Step):
    transport: str  # the one that the sender forces, or "auto"
    present: list[str]
    process: str = ""


def _set_up_socket(exchange: Exchange) -> Generator[None, None, LinkOrReason]:
    yield from ()
    settings = exchange.options.peer_timeout, exchange.options.faults, exchange.is_self
    if exchange.tls is None:
        return partial(SocketLink, exchange.sock, *settings)
    from pinwire._transport.tls.link import TlsLink

    return partial(TlsLink, exchange.sock, exchange.tls, *settings)


def _set_up_fabric(exchange: Exchange) -> Generator[float | None, None, LinkOrReason]:
    if exchange.tls is not None:
        return encryption.NO_FABRIC
    return (yield from over_fabric.set_up(exchange))


# The best transport comes first. Both sides try each in turn, until one gives a link.
TRANSPORTS: dict[str, Callable[[Exchange], Generator[float | None, None, LinkOrReason]]] = {
    "shm": over_shm.set_up,
    "fabric": _set_up_fabric,
    "socket": _set_up_socket,
}


def check(options: Options, address: Address | tcp_address.HostAddress) -> None:
    """Refuses options that cannot work at the address."""
    forced = options.transport
    if not isinstance(address, tcp_address.HostAddress):
        check_local(options)
    elif options.authkey is None:
        raise AuthError(f"{address} needs an authkey: pass authkey= or set PINWIRE_AUTHKEY")
    elif options.encrypt:
        if forced == "fabric":
            raise UnavailableError(f"{encryption.NO_FABRIC}. Other transports present: shm, socket")
        encryption.load_openssl()
    elif forced == "fabric" or (forced == "auto" and options.provider is not None):
        over_fabric.check(options)


def connect(
    sock: socket.socket,
    options: Options,
    address: str,
    role: str,
    adopt: handshake.Adopt[handshake.AnyOwner],
    before_welcome: Callable[[], object] = lambda: None,
) -> Generator[float | None, None, handshake.AnyOwner]:
    """Runs either side of the handshake. The socket is detached if the link takes it.

    It yields None to wait for the socket or, on the client only, a number of seconds to pause.
    """
    _tune(sock)
    terms = yield from handshake.greet(sock, options, role)
    prepare_process()
    connection = None
    try:
        with ExitStack() as cleanup:
            exchange = Exchange(sock, options, role == "client", terms.secret, cleanup)
            if options.encrypt or terms.wants_encryption:
                yield from encryption.start(exchange)
            make_link = yield from _choose(exchange)
            if exchange.is_client:
                exchange.send(Step())
            yield from exchange.receive(Step)
            peer = address if exchange.is_client else _peer_of(sock)
            if not exchange.is_client:
                before_welcome()
                exchange.send(Step())
            connection = adopt(make_link, terms, peer)
    except BaseException:
        if connection is not None:  # Ctrl-C came during the cleanup
            connection._abort()
        raise
    return connection


def _choose(exchange: Exchange) -> Generator[float | None, None, Callable[[], Link]]:
    token = _token.get()
    ours = exchange.options.transport
    exchange.send(_Transports(ours, list(TRANSPORTS), token))
    message = yield from exchange.receive(_Transports)
    theirs, exchange.is_self = message.transport, message.process == token
    present = [name for name in TRANSPORTS if name in message.present]
    exchange.is_forced = (ours, theirs) != ("auto", "auto")
    reason = "the peer does not have it"
    if "auto" not in (ours, theirs) and ours != theirs:
        reason = f"the peer forces {theirs:.20}"
    for name in present[:]:
        if ours in ("auto", name) and theirs in ("auto", name):
            outcome = yield from TRANSPORTS[name](exchange)
            if not isinstance(outcome, str):
                return outcome
            log.debug("no %s transport: %s", name, outcome)
            reason = outcome
            present.remove(name)
    forced = f"the {ours} transport" if ours != "auto" else f"the peer's forced {theirs:.20}"
    raise UnavailableError(f"cannot use {forced}: {reason}; those present: {', '.join(present)}")


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Within one host there is no network to share, and a system default that paces its packets, as
    # BBR does, only delays them. Linux always has Reno, and lets any user choose it.
    with suppress(OSError):
        if sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _peer_of(sock: socket.socket) -> str | None:
    with suppress(OSError):
        return f"tcp://{tcp_address.join(*sock.getpeername()[:2])}"
    return None
