import socket
from typing import final

from pinwire._options import Options
from pinwire._transport.fabric.packets import Packets
from pinwire._transport.link import Link

@final
class FabricLink(Link):
    def __init__(
        self, sock: socket.socket, packets: Packets, options: Options, is_self: bool, dials: bool
    ) -> None: ...
