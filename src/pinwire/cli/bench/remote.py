"""A run between two hosts: one listens and echoes, and the other connects and measures.

The Pipe contender runs over a second TCP connection to the same port, so a firewall needs one rule.
Commands to the far end go through pinwire, and nothing from the peer is unpickled.
"""

import hmac
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as PipeEnd
from time import monotonic

import pinwire
from pinwire._options import resolve
from pinwire._wireup.tcp_address import HostAddress
from pinwire.cli.bench import measure
from pinwire.cli.bench.measure import BenchError
from pinwire.cli.bench.results import Results
from pinwire.cli.children import TIMEOUT

_TOKEN_SIZE = 32


def serve(where: HostAddress, announce: Callable[[str], None]) -> None:
    """Serves one run. `announce` gets the address, with the port that was picked."""
    with pinwire.listen(str(where)) as listener:
        announce(listener.address)
        conn = listener.accept()
    with conn:
        largest = conn.recv(timeout=TIMEOUT)
        if type(largest) is not int or largest < 1:
            raise BenchError("the peer is not pinwire bench --connect")
        try:
            measure.check_memory(largest)
        except BenchError as error:
            conn.send(str(error))
            conn.close()
            raise
        port = int(listener.address.rpartition(":")[2])
        with _accept_pipe(conn, HostAddress(where.host, port)) as pipe:  # noqa: SIM117
            with suppress(pinwire.PeerClosedError):
                measure.serve(measure.contenders(conn, pipe), conn, largest)


def run(
    where: HostAddress, sizes: list[int], seconds: float, show_progress: Callable[[float], None]
) -> Results:
    measure.check_memory(max(sizes))
    with pinwire.connect(str(where)) as conn:
        conn.send(max(sizes), timeout=TIMEOUT)
        token = conn.recv(timeout=TIMEOUT)
        if type(token) is not bytes:
            cause = token if type(token) is str else "it is not pinwire bench --listen"
            raise BenchError(f"at {where}: {cause:.200}")
        with socket.create_connection((where.host, where.port), TIMEOUT) as sock:
            sock.sendall(token)
            pipe = _as_pipe(sock)
        with pipe:
            driver = measure.Driver(measure.contenders(conn, pipe), conn, max(sizes))
            rows = measure.rounds(driver, sizes, monotonic() + seconds, show_progress)
        stats = conn.stats()
        fallbacks, is_encrypted = list(stats["fallbacks"]), "tls" in stats
        return Results(rows, None, fallbacks, conn.transport, str(where), is_encrypted=is_encrypted)


def _accept_pipe(conn: pinwire.Connection, where: HostAddress) -> PipeEnd:
    token, deadline = os.urandom(_TOKEN_SIZE), monotonic() + TIMEOUT
    with where.listen()[0] as door:
        conn.send(token)
        while (left := deadline - monotonic()) > 0:
            door.settimeout(left)
            with suppress(TimeoutError, ConnectionError), door.accept()[0] as sock:
                sock.settimeout(1)
                if hmac.compare_digest(sock.recv(_TOKEN_SIZE, socket.MSG_WAITALL), token):
                    return _as_pipe(sock)
    raise BenchError(f"the peer made no second connection within {TIMEOUT:g} s")


def _as_pipe(sock: socket.socket) -> PipeEnd:
    sock.setblocking(True)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A Pipe's calls have no timeout, so the kernel has to notice a lost host.
    milliseconds = int(1000 * min(max(resolve({}).peer_timeout, 2), 86400))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return PipeEnd(sock.detach())
