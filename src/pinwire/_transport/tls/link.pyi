import socket
from collections.abc import Mapping
from typing import final

from pinwire._faults import Fault
from pinwire._transport.tcp import SocketLink
from pinwire._transport.tls.session import Session

@final
class TlsLink(SocketLink):
    def __init__(
        self,
        sock: socket.socket,
        session: Session,
        peer_timeout: float,
        faults: Mapping[str, Fault],
        is_self: bool,
    ) -> None: ...
