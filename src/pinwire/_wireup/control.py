"""The exchange of control messages over TCP, once both ends have proved that they hold the key."""

import hmac
import socket
import struct
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import msgspec

from pinwire._linux import fork
from pinwire._options import Options
from pinwire._transport.link import Link
from pinwire._util.interrupts import reraise_interrupt
from pinwire._wireup import handshake
from pinwire.errors import ProtocolError

if TYPE_CHECKING:
    from pinwire._transport.tls.session import Session

MAX_MESSAGE = 8192
_LENGTH = struct.Struct("<I")


class Step(msgspec.Struct):
    """One control message, as a JSON object. Without fields, it only says to go on."""


_Step = TypeVar("_Step", bound=Step)

# The result of a transport's set-up: a function that makes the link, or the reason why there is
# none. Both sides get the same kind of result.
LinkOrReason = Callable[[], Link] | str


@dataclass
class Exchange:
    sock: socket.socket
    options: Options
    is_client: bool
    secret: bytes
    cleanup: ExitStack  # unwound when the handshake ends, in success or failure
    is_self: bool = False
    is_forced: bool = False  # either side insists on one transport
    tls: "Session | None" = None  # once it is set, every message goes through it

    def send(self, message: Step) -> None:
        text = msgspec.json.encode(message)
        (self.tls or self.sock).sendall(_LENGTH.pack(len(text)) + text, socket.MSG_NOSIGNAL)

    def receive(self, kind: type[_Step]) -> Generator[None, None, _Step]:
        source = self.tls or self.sock
        (size,) = _LENGTH.unpack((yield from handshake.read(source, _LENGTH.size)))
        if size > MAX_MESSAGE:
            raise ProtocolError(f"the peer sent {size} bytes for one step of the handshake")
        text = yield from handshake.read(source, size)
        try:
            return msgspec.json.decode(text, type=kind)
        except (ValueError, RecursionError) as error:
            reraise_interrupt(error)
            raise ProtocolError(
                f"the peer sent a step of the handshake that makes no sense: {error!s:.200}"
            ) from None

    def derive(self, purpose: str) -> bytes:
        """Derives 32 bytes that only the two ends of this connection can know."""
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def hold(self, sock: socket.socket) -> socket.socket:
        """Closes the socket when the handshake ends, unless a link has taken it."""
        self.cleanup.enter_context(sock)
        self.cleanup.callback(lambda: fork.forget(sock.fileno()))
        fork.close_on_fork(sock.fileno())
        sock.setblocking(False)
        return sock
