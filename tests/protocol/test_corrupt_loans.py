"""Frames about shared memory are input too, and so is the memory that comes with them."""

import fcntl
import os
import socket
import struct

import pytest
from support import leaks
from support import rogue as r
from support.peers import PATIENCE, eventually
from support.rogue import MESSAGES, Rogue, form, start, whole

import pinwire

ARENA, FREED, LEND = 12, 13, 14
LENT = 32
HEADER = 4 << 20
LENGTH = HEADER + 4096
PASSING = b"\1"


def region(kind=ARENA, generation=1, base=1 << 30, length=LENGTH):
    return struct.pack("B7xQQQ", kind, generation, base, length)


def lend(*axes, ndim=None, word=0, generation=1, offset=HEADER, run=3, nbytes=3):
    ndim = len(axes) if ndim is None else ndim
    head = struct.pack("BBxxIQQQQ", LEND, ndim, word, generation, offset, run, nbytes)
    return head + b"".join(struct.pack("qq", *axis) for axis in axes)


def view(*shape, **fields):
    table = bytearray(form(*shape, **fields))
    table[3] = 1
    return whole(bytes(table))


@pytest.fixture
def peer(wire, cleanup):
    return cleanup.enter_context(Rogue(wire.listen()))


@pytest.fixture
def give(peer, cleanup):
    """Passes memory that has b"abc" after its header."""

    def give(size=LENGTH, seals=fcntl.F_SEAL_SHRINK, fd=None):
        if fd is None:
            fd = r.sealed_memory(size, 0)
            os.pwrite(fd, b"abc", HEADER)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        cleanup.callback(os.close, fd)
        socket.send_fds(peer.socket, [PASSING], [fd])
        return fd

    peer.show_life()
    return give


def write(peer, *frames):
    for frame in frames:
        peer.write(MESSAGES, frame)


def assert_refused(peer):
    with pytest.raises(pinwire.ProtocolError):
        peer.victim.recv(timeout=PATIENCE)
    assert peer.victim.closed


def test_an_honest_loan_is_read_and_returned_and_outlasts_an_early_freed(peer, give):
    fd = give()
    write(peer, region(), lend(word=2), view(3), region(FREED), region(FREED, 77))
    got = peer.victim.recv(timeout=PATIENCE)
    assert not peer.victim.poll(0) and bytes(got) == b"abc"
    with pytest.raises(PermissionError):
        os.ftruncate(fd, 0)
    mapped = leaks.mappings().total()
    assert os.pread(fd, 4, 136) == struct.pack("I", 0)
    del got
    assert os.pread(fd, 4, 136) == struct.pack("I", 1)
    assert eventually(lambda: leaks.mappings().total() == mapped - 1, 5)


BAD_FRAMES = {
    "a short arena": [region()[:24]],
    "a long freed": [region(FREED) + bytes(8)],
    "an arena that is all header": [region(length=HEADER)],
    "an arena that wraps": [region(base=2**64 - 4096)],
    "an absurd arena": [region(length=2**63)],
    "an arena longer than its memory": [region(length=LENGTH + 4096), lend()],
    "an arena without a descriptor": [region(), region(generation=2)],
    "an unknown arena": [region(), lend(generation=2)],
    "a freed arena": [region(), region(FREED), lend()],
    "a short loan": [region(), lend()[:32]],
    "missing axes": [region(), lend(ndim=1)],
    "too many axes": [region(), lend(*[(1, 0)] * 65)],
    "a word past the header": [region(), lend(word=1 << 20)],
    "within the header": [region(), lend(offset=HEADER - 1)],
    "past the end": [region(), lend(offset=LENGTH - 2)],
    "an offset that wraps": [region(), lend(offset=2**64 - 1)],
    "no bytes": [region(), lend(run=0, nbytes=0)],
    "more bytes than its runs": [region(), lend(nbytes=4)],
    "a stride past the end": [region(), lend((3, 2048), run=1)],
    "a stride before the start": [region(), lend((3, -1), run=1)],
    "a stride that wraps": [region(), lend((5, 2**62), run=1, nbytes=5)],
    "a negative length": [region(), lend((-1, 1), (-3, 1), run=1)],
    "lengths that wrap": [region(), lend((2**32, 0), (2**32, 0), run=1, nbytes=0)],
    "a loan within a message": [region(), start(form(9), 9, b"x"), lend()],
    "a view without a loan": [view(3)],
    "a loan without a view": [region(), lend(), whole(form(3), b"abc")],
    "two loans for one view": [region(), lend(), lend(), view(3)],
    "a view longer than its loan": [region(), lend(), view(4096)],
    "a shape that is not its loan's": [region(), lend((3, 8), run=2, nbytes=6), view(2, 3)],
    "an aborted loan": [region(), lend(), r.label(r.ABORT), view(3)],
    "a payload without loans": [start(form(3), 3, flags=r.RTS | LENT)],
    "a payload longer than its loans": [region(), lend(), start(form(9), 9, flags=r.RTS | LENT)],
    "a lent payload that is no offer": [region(), lend(), start(form(3), 3, flags=LENT)],
}


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_ends_the_connection(peer, give, name):
    give()
    write(peer, *BAD_FRAMES[name])
    assert_refused(peer)


@pytest.mark.parametrize("kind", ["unsealed", "shrunk", "read-only", "a file", "no memory"])
def test_memory_that_could_fault_is_never_mapped(peer, give, tmp_path, kind):
    if kind == "a file":
        os.ftruncate(give(fd=os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)), LENGTH)
    elif kind == "no memory":
        give(fd=os.eventfd(0))
    elif kind == "read-only":
        give(seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)
    elif kind == "unsealed":
        give(seals=fcntl.F_SEAL_GROW)
    else:
        fd = give(seals=0)
        os.ftruncate(fd, HEADER)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    write(peer, region(), lend(), view(3))
    assert_refused(peer)
