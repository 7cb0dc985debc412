import socket
from collections.abc import Mapping

from typing_extensions import disjoint_base

from pinwire._faults import Fault
from pinwire._transport.link import Link

@disjoint_base
class SocketLink(Link):
    def __init__(
        self, sock: socket.socket, peer_timeout: float, faults: Mapping[str, Fault], is_self: bool
    ) -> None: ...
