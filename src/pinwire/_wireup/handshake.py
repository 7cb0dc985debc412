"""The handshake of `connect` and `listen`. docs/architecture.md lists its steps.

Each side is a generator over a non-blocking socket, which yields when it must wait to read. So the
same code serves a blocking call, a coroutine, and the acceptor thread.
"""

import array
import errno
import functools
import hashlib
import hmac
import os
import socket
import struct
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, TypeVar

from pinwire._linux import credentials
from pinwire._options import Options
from pinwire._protocol.progress.thread import prepare_process
from pinwire._transport.link import Link
from pinwire._transport.shm.link import ShmLink
from pinwire._transport.shm.segment import End, create_end
from pinwire.errors import AuthError, ProtocolError

MAGIC = b"pinwire\n"
VERSION = 2
_PREAMBLE = struct.Struct("<8sI")  # the same in every version
_TERMS = struct.Struct("<???xQ32s")  # has a key, allow_pickle, encrypt, max_queued_bytes, nonce
_PROOF_SIZE = 32
_ROOM = socket.CMSG_SPACE(3 * 4)  # room for the memfd and two eventfds of an `End`
_YES, _NO, _EXHAUSTED = b"y", b"n", b"x"


class Terms(NamedTuple):
    """What the handshake has established about the peer."""

    pid: int
    allows_pickle: bool
    wants_encryption: bool
    max_queued_bytes: int
    secret: bytes  # unique to this connection; empty without an authkey


class Owner(Protocol):
    """The object that takes ownership of a link."""

    def _abort(self) -> None: ...


class Readable(Protocol):
    """A socket, or the TLS session on one."""

    def recv(self, size: int, /) -> bytes: ...


AnyOwner = TypeVar("AnyOwner", bound=Owner)
# The last step of a handshake, which its caller supplies. It gets a function that makes the link,
# the peer's terms and the peer's address. The link is made only there, together with its owner,
# so that no signal handler can come between the two and leave it unowned.
Adopt = Callable[[Callable[[], Link], Terms, str | None], AnyOwner]


def as_client(
    sock: socket.socket, options: Options, address: str, adopt: Adopt[AnyOwner]
) -> Generator[None, None, AnyOwner]:
    terms = yield from greet(sock, options, "client")
    prepare_process()
    end = yield from receive_end(sock)
    try:
        end.claim()
        sock.sendall(_YES, socket.MSG_NOSIGNAL)
        yield from read(sock, 1)  # the connection now waits in the listener's backlog
        return adopt(link_maker(end, options), terms, address)
    finally:
        end.close()


def as_server(sock: socket.socket, options: Options) -> Generator[None, None, tuple[End, Terms]]:
    """Runs the listener's steps. The caller finishes with `welcome`, and closes the `End`."""
    terms = yield from greet(sock, options, "server")
    try:
        prepare_process()
        end = create_end(sock)
    except OSError:
        sock.sendall(_EXHAUSTED, socket.MSG_NOSIGNAL)
        raise
    try:
        send_end(end)
        yield from read(sock, 1)
    except BaseException:
        end.close()
        raise
    return end, terms


def link_maker(end: End, options: Options) -> Callable[[], ShmLink]:
    return functools.partial(ShmLink, end, options.faults, credentials.peer_ids(end.socket)[0])


def send_end(end: End) -> None:
    """Claims a new `End`, and sends the peer the descriptors for the other end."""
    end.claim()
    memory, event_fd, peer_event_fd = end.descriptors()
    rights = (
        socket.SOL_SOCKET,
        socket.SCM_RIGHTS,
        array.array("i", [memory, peer_event_fd, event_fd]),
    )
    end.socket.sendmsg([_YES], [rights], socket.MSG_NOSIGNAL)


def welcome(
    end: End, options: Options, address: str, terms: Terms, adopt: Adopt[AnyOwner]
) -> AnyOwner:
    end.socket.sendall(_YES, socket.MSG_NOSIGNAL)
    return adopt(link_maker(end, options), terms, address)


def greet(sock: socket.socket, options: Options, role: str) -> Generator[None, None, Terms]:
    """Exchanges versions and terms, and authenticates the peer.

    Both sides send the same fields and make the same checks, so both know why a handshake failed.
    """
    key = options.authkey
    ours = _TERMS.pack(
        bool(key), options.allow_pickle, options.encrypt, options.max_queued_bytes, os.urandom(32)
    )
    sock.sendall(_PREAMBLE.pack(MAGIC, VERSION) + ours, socket.MSG_NOSIGNAL)
    _, version = _PREAMBLE.unpack((yield from read(sock, _PREAMBLE.size, MAGIC)))
    if version != VERSION:
        raise ProtocolError(
            f"the peer speaks version {version} of the protocol and this side version {VERSION}; "
            "install the same release of pinwire on both"
        )
    theirs = yield from read(sock, _TERMS.size)
    has_key, allows_pickle, wants_encryption, max_queued_bytes, _ = _TERMS.unpack(theirs)
    is_local, secret = sock.family == socket.AF_UNIX, b""
    pid, uid = credentials.peer_ids(sock) if is_local else (0, -1)
    if key and has_key:
        said = ours + theirs if role == "client" else theirs + ours
        secret = yield from _prove(sock, key, role, said if is_local else b"tcp" + said)
    elif key or has_key:
        holder, other = ("this side", "the peer") if key else ("the peer", "this side")
        raise AuthError(f"{holder} has an authkey and {other} has none")
    elif credentials.may_be_anyone(uid):
        raise AuthError("the peer's user is unknown in this user namespace; give both an authkey")
    elif uid != os.geteuid():
        raise AuthError(f"the peer is user {uid} and this is {os.geteuid()}; give both an authkey")
    return Terms(pid, allows_pickle, wants_encryption, max_queued_bytes, secret)


def _prove(sock: socket.socket, key: bytes, role: str, said: bytes) -> Generator[None, None, bytes]:
    """Proves that both sides hold the key, and returns the connection's secret.

    The client proves first, so a stranger gets nothing to test guesses against.

    `said` holds a nonce from each side, so a proof is good for this connection only.
    """
    is_padded = key != key.strip()
    key = hashlib.sha256(key).digest()  # HMAC pads a key with zeros, so b"k" would equal b"k\0"
    client, server = (hmac.digest(key, side + said, "sha256") for side in (b"client", b"server"))
    if role == "client":
        sock.sendall(client, socket.MSG_NOSIGNAL)
    proof = yield from read(sock, _PROOF_SIZE)
    right = hmac.compare_digest(proof, server if role == "client" else client)
    if role == "server":
        sock.sendall(server if right else _NO * _PROOF_SIZE, socket.MSG_NOSIGNAL)
    if not right:
        hint = "; this side's begins or ends with spaces or a line end" if is_padded else ""
        raise AuthError(f"the peer has another authkey{hint}")
    return hmac.digest(key, b"secret" + said, "sha256")


def read(sock: Readable, size: int, start: bytes = b"") -> Generator[None, None, bytes]:
    data = b""
    while len(data) < size:
        try:
            part = sock.recv(size - len(data))
        except BlockingIOError:
            yield
            continue
        if not part:
            raise ConnectionResetError("the peer hung up during the handshake")
        data += part
        if not start.startswith(data[: len(start)]):
            raise ProtocolError("the peer does not speak pinwire's protocol")
    return data


def receive_end(sock: socket.socket) -> Generator[None, None, End]:
    received: list[Any] = []
    try:
        while not received:
            try:
                # `map` lets C code store the result. With a plain assignment, Ctrl-C could come
                # just after the call and leak the descriptors.
                received += map(sock.recvmsg, [1], [_ROOM], [socket.MSG_CMSG_CLOEXEC])
            except BlockingIOError:
                yield
        (verdict, _, flags, _), fds = received[0], _passed(received)
        if verdict == _YES and len(fds) == 3:
            for event_fd in fds[1:]:
                os.set_blocking(event_fd, False)
            end, received = End(sock, fds[0], fds[1], fds[2], 1), []
            return end
    finally:
        if received:
            for fd in _passed(received):
                os.close(fd)
    if flags & socket.MSG_CTRUNC and len(fds) < 3:
        raise OSError(errno.EMFILE, "descriptors were dropped")
    if verdict == _EXHAUSTED:
        raise OSError(errno.ENOBUFS, "the listener has run out of descriptors or memory")
    if not verdict:
        # The listener passed the checks that both sides make, so either its check of our user
        # failed, or it died.
        raise ConnectionResetError("the listener hung up; if it is another user, use an authkey")
    raise ProtocolError("the listener sent no shared memory")


def _passed(received: list[Any]) -> list[int]:
    rights = [data for _, kind, data in received[0][1] if kind == socket.SCM_RIGHTS]
    return array.array("i", b"".join(rights)).tolist()
