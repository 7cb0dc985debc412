"""A peer that speaks the shared-memory protocol by hand, so that it can get any part wrong."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct

from pinwire._wireup.unix_address import Address
from support.peers import PATIENCE

WHOLE, START, MORE, ABORT, CTS, STOP, FIN, CANCEL, PUSHED, CREDIT, DATA = range(1, 12)
DESCRIPTOR = 20
STREAM, GET, PUT = 0, 3, 5
RTS = 4
MESSAGES, CONTROL, BULK = range(3)
UINT8 = 3

# Offsets in one side of the segment.
PEER_STATE, CLAIMED = 0, 4
CAPACITIES = (320 << 10, 16 << 10, 512 << 10)
RINGS = tuple(4096 + sum(CAPACITIES[:lane]) for lane in range(3))
SLOTS = 4096 + sum(CAPACITIES)
SIDE = SLOTS + 4 * 32768


def greeting(magic=b"pinwire\n", version=2, has_key=False, pickles=False):
    return struct.pack("<8sI??2xQ32s", magic, version, has_key, pickles, 256 << 20, bytes(32))


def form(*shape, kind=0, code=UINT8, text=b"", itemsize=1):
    """The header of one bare array. With a code of 0, `text` names the dtype."""
    packed = struct.pack(f"BBBxI{len(shape)}q", kind, len(shape), code, len(text), *shape)
    return packed if code else packed + struct.pack("q", itemsize) + text + bytes(-len(text) % 8)


def contents(count, skeleton_size):
    return struct.pack("B3xIQ", 255, count, skeleton_size)


def entry(source=0, role=0):
    return struct.pack("QQII", 1, 1, source, role)


def label(kind, flags=0, space=0, tag=0):
    return struct.pack("BBHIQ", kind, space, flags, 0, tag)


def whole(header, payload=b"", **fields):
    return label(WHOLE, len(header), **fields) + header + payload


def start(header, nbytes, body=b"", *, flags=0, header_size=None, slot=0, address=0, runs=0):
    """An RTS made this way has the id 1."""
    size = len(header) if header_size is None else header_size
    head = struct.pack("QQIIQQ", size, nbytes, slot, 1, address, runs)
    return label(START, flags) + head + header + body


def more(body):
    return label(MORE).ljust(56, b"\0") + body


def note(kind, *, method=0, fallback=0, slot=0, id=1, attempt=1, offset=0, value=0):
    return struct.pack("BBBxIIIQq", kind, method, fallback, slot, id, attempt, offset, value)


def data(body, kind=DATA, **fields):
    return note(kind, **fields).ljust(56, b"\0") + body


def sealed_memory(size, seals=fcntl.F_SEAL_SHRINK):
    fd = os.memfd_create("rogue", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def dial(listener):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(PATIENCE)
    Address.parse(listener.address).connect(sock)
    return sock


def read(sock, size):
    received = b""
    while len(received) < size and (part := sock.recv(size - len(received))):
        received += part
    return received


class Rogue:
    """A client of the test's own listener. `victim` is the real connection at the other end."""

    def __init__(self, listener, **terms):
        self.socket = dial(listener)
        self.socket.sendall(greeting(**terms))
        read(self.socket, len(greeting()))
        _, fds, _, _ = socket.recv_fds(self.socket, 1, 3)
        assert os.fstat(fds[0]).st_size == 2 * SIDE, "the segment's layout has changed"
        self.memory = mmap.mmap(fds[0], 2 * SIDE)
        for fd in fds:
            os.close(fd)
        self.poke(CLAIMED, 1)
        self.socket.sendall(b"y")
        self.victim = listener.accept(PATIENCE)
        self._offsets = [0, 0, 0]
        self._life = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.victim._abort()
        self.socket.close()
        self.memory.close()
        if self._life is not None:
            self._life.close()

    def show_life(self):
        """Sends a liveness page, without which the victim tries no CMA."""
        fd = sealed_memory(4096)
        self._life = mmap.mmap(fd, 4096)
        nonce_at = ctypes.addressof(ctypes.c_char.from_buffer(self._life, 136))
        struct.pack_into("QQ", self._life, 136, 0x5EED, nonce_at)
        socket.send_fds(self.socket, [b"\0"], [fd])
        os.close(fd)

    def poke(self, offset, word):
        """Writes a word in our side of the segment."""
        struct.pack_into("I", self.memory, SIDE + offset, word)

    def write(self, lane, frame, size=None):
        """`size` is what the ring's word is to claim."""
        at = RINGS[lane] + self._offsets[lane]
        self.memory[SIDE + at + 8 : SIDE + at + 8 + len(frame)] = frame
        self.poke(at, len(frame) if size is None else size)
        self._offsets[lane] += (len(frame) + 8 + 63) // 64 * 64

    def send_rts(self, nbytes, **fields):
        self.poke(SLOTS, 1 << 3)
        self.write(MESSAGES, start(form(nbytes), nbytes, flags=RTS, **fields))

    def has_answer(self):
        """Whether the victim has written to its control lane."""
        return any(self.memory[RINGS[CONTROL] : RINGS[CONTROL] + 4])

    def call(self):
        """Wakes the victim's progress thread."""
        self.socket.send(b"\0", socket.MSG_NOSIGNAL)
