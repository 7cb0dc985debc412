"""A proxy on loopback between a test's own client and listener, which can damage the traffic."""

import socket
import threading
from contextlib import suppress

from support import tcp_rogue
from support.peers import PATIENCE, eventually


def split_records(data):
    """The whole TLS records at the start of `data`."""
    records = []
    while len(data) >= 5 and len(data) >= (size := 5 + int.from_bytes(data[3:5])):
        records.append(bytes(data[:size]))
        data = data[size:]
    return records


def flipped(data, index, mask=1):
    changed = bytearray(data)
    changed[index] ^= mask
    return bytes(changed)


class Proxy:
    """Serves one client. `flips` maps "up" or "down" to the offset of a byte to change.

    "up" is from the client to the listener. `seen` has what each end has sent.
    """

    def __init__(self, cleanup, listener, **flips):
        self._door = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"tcp://127.0.0.1:{self._door.getsockname()[1]}"
        self.seen, self._flips = {"up": bytearray(), "down": bytearray()}, flips
        self._held_from, self._sockets = None, []
        self._thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
        self._thread.start()
        cleanup.callback(self._stop)

    def flip_after(self, size):
        """Changes the byte that the client sends after that many more."""
        self._flips["up"] = len(self.seen["up"]) + size

    def hold(self):
        """From now on, what the client sends goes no further."""
        self._held_from = len(self.seen["up"])

    def held(self, size):
        """Waits until whole records of at least that many bytes are held, and returns them."""

        def records():
            return split_records(self.seen["up"][self._held_from :])

        assert eventually(lambda: sum(map(len, records())) >= size)
        return records()

    def deliver(self, *parts):
        with suppress(ConnectionError):  # the listener's end may give up before the last byte
            self._sockets[1].sendall(b"".join(parts))

    def cut(self):
        self._sockets[1].shutdown(socket.SHUT_WR)

    def _serve(self, listener):
        with suppress(OSError), self._door.accept()[0] as near, tcp_rogue.dial(listener) as far:
            self._door.shutdown(socket.SHUT_RDWR)
            self._sockets = near, far
            for sock in self._sockets:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            down = threading.Thread(target=self._pump, args=["down", far, near], daemon=True)
            down.start()
            self._pump("up", near, far)
            down.join()

    def _pump(self, way, source, target):
        seen = self.seen[way]
        with suppress(OSError):
            while part := source.recv(1 << 16):
                is_held = way == "up" and self._held_from is not None
                index = self._flips.get(way, -1) - len(seen)
                seen += part
                if not is_held:
                    target.sendall(flipped(part, index) if 0 <= index < len(part) else part)
        if way == "down" or self._held_from is None:
            with suppress(OSError):
                target.shutdown(socket.SHUT_WR)

    def _stop(self):
        for sock in self._door, *self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._thread.join(PATIENCE)
