"""Moves a TCP connection to shared memory, if the peer proves to be on this host.

No host name or boot id is trusted. The listener opens an abstract Unix socket for this one client,
which only a process under the same kernel and in the same network namespace can reach. Each step on
that socket is followed by a control message over TCP, so neither side waits on anything but TCP.
"""

import hmac
import socket
from collections.abc import Generator
from contextlib import suppress

from pinwire._transport.shm.segment import End, create_end
from pinwire._util.unpatched import Socket
from pinwire._wireup import handshake
from pinwire._wireup.control import Exchange, LinkOrReason, Step

_ELSEWHERE = "the peer is on another host, or in another network namespace"
_MAX_CALLERS = 16


class _Called(Step):
    has_called: bool


class _Admitted(Step):
    admitted: bool


def set_up(exchange: Exchange) -> Generator[None, None, LinkOrReason]:
    name = b"\0pinwire-tcp/" + exchange.derive("door")[:16].hex().encode()
    end = yield from (_as_client if exchange.is_client else _as_server)(exchange, name)
    return _ELSEWHERE if end is None else handshake.link_maker(end, exchange.options)


def _as_server(exchange: Exchange, name: bytes) -> Generator[None, None, End | None]:
    server = sock = end = None
    with suppress(PermissionError):  # a sandbox may forbid Unix sockets
        server = exchange.hold(Socket(socket.AF_UNIX))
        server.bind(name)
        server.listen(_MAX_CALLERS)
    exchange.send(Step())
    if (yield from exchange.receive(_Called)).has_called and server is not None:
        sock = _admit(exchange, server)
    if sock is not None:
        end = create_end(sock)
        exchange.cleanup.callback(end.close)
        sock.sendall(exchange.derive("server"), socket.MSG_NOSIGNAL)
        handshake.send_end(end)
    exchange.send(_Admitted(end is not None))
    return end


def _admit(exchange: Exchange, server: socket.socket) -> socket.socket | None:
    """Accepts the caller that sends the client's proof, as anyone on this host can see the name."""
    for _ in range(_MAX_CALLERS + 1):
        try:
            sock = exchange.hold(server.accept()[0])
        except BlockingIOError:
            break
        if _proves(sock, exchange.derive("client")):
            return sock
    return None


def _as_client(exchange: Exchange, name: bytes) -> Generator[None, None, End | None]:
    yield from exchange.receive(Step)
    has_called = False
    with suppress(ConnectionError, BlockingIOError, PermissionError):
        sock = exchange.hold(Socket(socket.AF_UNIX))
        sock.connect(name)
        sock.sendall(exchange.derive("client"), socket.MSG_NOSIGNAL)
        has_called = True
    exchange.send(_Called(has_called))
    if not (yield from exchange.receive(_Admitted)).admitted:
        return None
    if not (has_called and _proves(sock, exchange.derive("server"))):
        raise ConnectionResetError("the listener's Unix socket is not its own")
    end = yield from handshake.receive_end(sock)
    exchange.cleanup.callback(end.close)
    end.claim()
    return end


def _proves(sock: socket.socket, proof: bytes) -> bool:
    try:
        return hmac.compare_digest(sock.recv(len(proof)), proof)
    except (BlockingIOError, ConnectionError):
        return False
