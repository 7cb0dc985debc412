"""The socket transport, with TLS between its buffers and the socket."""

import socket
from collections.abc import Mapping

import cython
from cython import NULL, address, bint
from cython.cimports.pinwire._transport.tcp import SocketLink
from cython.cimports.pinwire._transport.tls.session import Session

from pinwire._faults import Fault


@cython.final
@cython.cclass
class TlsLink(SocketLink):
    def __init__(
        self,
        sock: socket.socket,
        session: Session,
        peer_timeout: float,
        faults: Mapping[str, Fault],
        is_self: bint,
    ) -> None:
        """Takes over a socket and its session, which have finished the handshake."""
        self.session = session
        self.incoming.layer = self.outgoing.layer = address(session.records.layer)
        # Until now it has read no further than it had to. So any frame that has already arrived
        # is in the kernel, and will wake the progress thread.
        session.records.reads_ahead = True
        SocketLink.__init__(self, sock, peer_timeout, faults, is_self)

    def release(self) -> cython.void:
        SocketLink.release(self)
        self.session.release()

    def stats(self) -> dict:
        session = self.session
        updates = session.records.key_updates
        return {
            "tls": {"version": session.version, "cipher": session.cipher, "key_updates": updates}
        }

    def damage(self) -> str | None:
        if self.session.records.failure == NULL:
            return None
        reason = self.session.records.failure.decode()
        return f"an encrypted record was changed, repeated or left out on its way ({reason})"
