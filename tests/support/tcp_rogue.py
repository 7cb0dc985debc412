"""A peer that speaks over TCP by hand, so that it can get any part wrong."""

import hashlib
import hmac
import json
import socket
import struct
from contextlib import suppress

from support.peers import KEY, PATIENCE
from support.rogue import greeting, read

GREETING = greeting(has_key=True)
PEER_STATE = 16


def dial(listener):
    host, _, port = listener.address.removeprefix("tcp://").rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def proof(heard, role=b"client", key=KEY):
    """For a client that said GREETING."""
    said = role + b"tcp" + GREETING[12:] + heard[12:]
    return hmac.digest(hashlib.sha256(key).digest(), said, "sha256")


def authenticate(sock):
    """Returns the proof that it gave."""
    sock.sendall(GREETING)
    heard = read(sock, len(GREETING))
    sock.sendall(proof(heard))
    assert read(sock, 32) == proof(heard, b"server")
    return proof(heard)


def remark(value):
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    return struct.pack("<I", len(text)) + text


def read_until_dropped(sock):
    heard = b""
    with suppress(ConnectionResetError):
        while part := sock.recv(1000):
            heard += part
    return heard


def framed(lane, frame, poured=b"", *, poured_size=None):
    count = len(poured) if poured_size is None else poured_size
    padding = bytes(-(len(frame) + count) % 8)
    return struct.pack("<HHI", len(frame), lane, count) + frame + padding + poured


class TcpRogue:
    """A client of the test's own listener. `victim` is the real connection at the other end."""

    def __init__(self, listener):
        self.socket = dial(listener)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        authenticate(self.socket)
        self.socket.sendall(remark({"transport": "socket", "present": ["socket"]}) + remark({}))
        for _ in range(2):
            read(self.socket, *struct.unpack("<I", read(self.socket, 4)))
        self.victim = listener.accept(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.victim._abort()
        self.socket.close()

    def write(self, *frames):
        self.socket.sendall(b"".join(frames))

    def next_frame(self):
        size, _, _ = struct.unpack("<HHI", read(self.socket, 8))
        return read(self.socket, size + -size % 8)[:size]
