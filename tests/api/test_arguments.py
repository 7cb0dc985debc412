"""A bad argument is a clear error at once, and the connection and its messages are unharmed."""

import enum
import math
import mmap
from fractions import Fraction

import numpy as np
import pytest
from support.peers import PATIENCE

import pinwire

BAD_TAGS = [
    *((tag, ValueError) for tag in (-1, 2**96, -(2**64), np.int8(-1))),
    pytest.param(10**5000, ValueError, id="huge"),
    *((tag, TypeError) for tag in (1.0, "1", b"1", (1,))),
]


@pytest.fixture
def conn(wire):
    """Has one message queued, which must still be the only one afterwards, in either direction."""
    conn, peer = wire.pair()
    peer.send(b"queued")
    assert conn.poll(PATIENCE)
    yield conn
    assert conn.recv(timeout=0) == b"queued"
    conn.send(b"usable")
    assert peer.recv(timeout=PATIENCE) == b"usable"


def selecting_calls(conn):
    return [
        conn.recv,
        conn.irecv,
        conn.probe,
        lambda **keywords: conn.recv_into(bytearray(6), **keywords),
        lambda **keywords: conn.irecv_into(bytearray(6), **keywords),
        lambda **keywords: pinwire.wait([conn], **keywords),
    ]


@pytest.mark.parametrize(("bad", "error"), BAD_TAGS)
def test_bad_tags_and_masks(conn, bad, error):
    for call in (conn.send, conn.isend):
        with pytest.raises(error, match="tag must be"):
            call(b"x", bad)
    for call in selecting_calls(conn):
        with pytest.raises(error, match="tag must be"):
            call(tag=bad)
        with pytest.raises(error, match="mask must be"):
            call(tag=0, mask=bad)


def test_any_kind_of_integer_is_a_tag(wire):
    a, b = wire.pair()
    for tag in (np.uint64(2**64 - 1), np.int8(3), enum.IntEnum("Tag", "FIRST").FIRST, True):
        a.send(b"", tag)
        status = b.recv_into(bytearray(), tag, mask=tag)
        assert (type(status.tag), status.tag) == (int, int(tag))


@pytest.mark.parametrize(
    ("bad", "error"), [(-1, ValueError), (math.nan, ValueError), ("1", TypeError), (1j, TypeError)]
)
def test_bad_timeouts(wire, conn, bad, error):
    request, listener = conn.irecv(5), wire.listen()
    polls = [conn.poll, lambda timeout: pinwire.wait([conn], timeout)]
    for call in (
        *([] if bad == -1 else polls),  # these take a negative timeout as 0
        conn.recv,
        conn.probe,
        conn.close,
        request.wait,
        listener.accept,
        lambda timeout: conn.send(b"x", timeout=timeout),
        lambda timeout: conn.recv_into(bytearray(6), timeout=timeout),
        lambda timeout: pinwire.wait_all([request], timeout),
        lambda timeout: pinwire.connect(listener.address, timeout=timeout),
    ):
        with pytest.raises(error, match="timeout must be"):
            call(timeout=bad)


@pytest.mark.parametrize("timeout", [30, np.float32(30), Fraction(61, 2), 1e300, math.inf])
def test_any_kind_of_number_is_a_timeout(wire, timeout):
    listener = wire.listen()
    client = wire.own(pinwire.connect(listener.address, timeout=timeout))
    server = wire.own(listener.accept(timeout))
    client.send(b"x", timeout=timeout)
    assert server.recv(timeout=timeout) == b"x"
    client.close(timeout)


READ_ONLY = {
    "bytes": lambda: b"123456",
    "view": lambda: memoryview(bytearray(6)).toreadonly(),
    "array": lambda: np.frombuffer(b"123456", np.uint8),
    "broadcast": lambda: np.broadcast_to(np.zeros(1, np.uint8), 6),
    "mmap": lambda: mmap.mmap(-1, 6, access=mmap.ACCESS_READ),
}


@pytest.mark.parametrize("kind", READ_ONLY)
def test_read_only_targets(conn, kind):
    for call in (conn.recv_into, conn.irecv_into):
        with pytest.raises((TypeError, ValueError), match="read-only"):
            call(READ_ONLY[kind]())


@pytest.mark.parametrize("target", [None, 7, "text", object(), np.zeros(2, object), np.float32(1)])
def test_targets_that_are_no_arrays(conn, target):
    for call in (conn.recv_into, conn.irecv_into):
        with pytest.raises((TypeError, ValueError), match="target"):
            call(target)


@pytest.mark.parametrize(
    "obj",
    [
        np.array([None]),
        np.zeros(1, [("field", object)]),
        np.ma.masked_array([1]),
        object(),
    ],
)
def test_things_that_cannot_be_sent(conn, obj):
    for call in (conn.send, conn.isend):
        with pytest.raises(TypeError, match="obj"):
            call(obj)


def test_a_bad_device(conn):
    for call in (conn.recv, conn.irecv):
        with pytest.raises(ValueError, match="unknown device 'abacus'; use cpu, cuda:N"):
            call(device="abacus")


def test_bad_items_to_wait_for(conn):
    for items in (conn, [conn, 3.0], None):
        for call in (pinwire.wait, pinwire.wait_all):
            with pytest.raises(TypeError):
                call(items, 0)
    with pytest.raises(ValueError, match="never return"):
        pinwire.wait([])
