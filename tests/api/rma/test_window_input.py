"""Bad arguments are refused before anything moves, and the owner checks what a peer asks."""

import struct

import numpy as np
import pytest
from support import rogue as r
from support.peers import PATIENCE, eventually
from support.rogue import MESSAGES, Rogue
from support.stage import same
from support.windows import blocks, every_verb, opened

import pinwire
from pinwire._api.rma.rkey import unseal

BAD_ROWS = [
    ([0, -1], "is -1"),
    ([0, 8], "is 8"),
    (np.array([0, 2**63], np.uint64), "past the last"),
    ([0, 2**70], "64-bit integers"),
    ([True, False], "booleans"),
    ([0, True], "booleans"),
    (np.ones(8, bool), "booleans"),
    (np.ma.array([0, 1], mask=[0, 1]), "masked"),
    ([0.0, 1.0], "integers"),
    ([[0, 1]], "shape"),
    ({0, 1}, "set"),
    ("01", "str"),
    ([0, 1, 2], "names"),
    (slice(-2, None), "there are 8"),
    (slice(6, 9), "there are 8"),
    (slice(8, 5, -1), "there are 8"),
    (slice(False, 2), "booleans"),
    (slice(0, 2.0), "integers"),
    (slice(0, 2, 0), "zero"),
]


def frozen(array):
    array.flags.writeable = False
    return array


@pytest.fixture
def remote(wire):
    """Afterwards nothing has been sent, and the window works."""
    ends, array = wire.pair(), blocks(8, size=4)
    _, remote = opened(ends, array)
    before = ends[1].stats()["sent"]
    yield remote
    assert ends[1].stats()["sent"] == before
    remote.read(local := np.zeros_like(array))
    assert same(local, blocks(8, size=4))


@pytest.mark.parametrize("verb", ["read", "write", "iread", "iwrite"])
def test_bad_indices(remote, verb):
    local, move = np.zeros((8, 4), np.uint8), getattr(remote, verb)
    for rows, words in BAD_ROWS:
        for both in (rows, [0, 1]), ([0, 1], rows):
            with pytest.raises(ValueError, match=words):
                move(local, *both)
    twins = [1, 2, 3], [5, 2, 5]
    with pytest.raises(ValueError, match="row 5 twice"):
        move(local, *(twins if "read" in verb else twins[::-1]))
    assert not local.any()


@every_verb
def test_a_local_array_that_does_not_match(remote, verb):
    move = getattr(remote, verb)
    for shape, dtype in ((8, 4), "i1"), ((8, 5), "u1"), ((32,), "u1"), ((8, 4, 1), "u1"):
        with pytest.raises(pinwire.MismatchError, match=r"local is .* the window uint8"):
            move(np.zeros(shape, dtype))
    with pytest.raises(pinwire.MismatchError, match="only 7"):
        move(np.zeros((7, 4), "u1"))
    with pytest.raises(pinwire.MismatchError, match="a list of 1"):
        move([np.zeros((8, 4), "u1")])
    with pytest.raises(TypeError, match="must be an array"):
        move(None)
    with pytest.raises(ValueError, match="timeout"):
        move(np.zeros((8, 4), "u1"), timeout=float("nan"))


def test_destinations_that_cannot_be_written(remote):
    with pytest.raises(ValueError, match="read-only"):
        remote.read(frozen(np.zeros((8, 4), "u1")))
    with pytest.raises(ValueError, match="broadcast"):
        remote.read(np.lib.stride_tricks.as_strided(np.zeros(4, "u1"), (8, 4), (0, 1)))


def test_a_row_named_twice_among_very_many(wire):
    array = np.zeros(1 << 22, np.uint8)
    _, remote = opened(wire.pair(), array)
    with pytest.raises(ValueError, match="row 4000000 twice"):
        remote.write(np.ones(3, np.uint8), [4_000_000, 1, 4_000_000])
    remote.write(np.ones(2, np.uint8), [4_000_000, 1])
    assert np.flatnonzero(array).tolist() == [1, 4_000_000]


def test_what_cannot_be_exposed(wire):
    conn, array = wire.pair()[0], np.zeros((2, 3))
    for arrays, keywords, error, words in [
        ([], {}, ValueError, "empty list"),
        ({"a": array}, {}, TypeError, "must be an array"),
        ([array, 3], {}, TypeError, r"arrays\[1\]"),
        (np.zeros(2, object), {}, TypeError, "cannot use arrays"),
        (np.zeros(()), {}, ValueError, "no axis 0"),
        (array, {"axis": -3}, ValueError, "no axis -3"),
        (array, {"axis": 1.0}, TypeError, "axis must be an integer"),
        (array, {"axis": True}, TypeError, "axis must be an integer"),
        ([array, array.T], {}, ValueError, "unlike the first"),
        ([array, array.astype("f4")], {}, ValueError, "unlike the first"),
        ([array, array], {"writable": True}, ValueError, "twice"),
        (b"abc", {"writable": True}, ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=words):
            conn.expose(arrays, **keywords)
    conn.close()
    with pytest.raises(pinwire.ClosedError):
        conn.expose(array)


def test_a_window_is_read_only_by_default(wire):
    owner, peer = wire.pair()
    remote, local = peer.open_window(owner.expose(b"abc").key), bytearray(3)
    assert not remote.writable
    with pytest.raises(ValueError, match="read-only"):
        remote.write(local)
    remote.read(local)
    assert local == b"abc"


def test_damaged_and_foreign_keys(wire):
    (owner, peer), others, array = wire.pair(), wire.pair(), np.arange(4)
    key, foreign = owner.expose(array).key, others[0].expose(array).key
    flipped = [key[:at] + bytes([key[at] ^ 1]) + key[at + 1 :] for at in range(len(key))]
    for bad in [foreign, key + b"\0", *flipped, *(key[:end] for end in range(len(key)))]:
        with pytest.raises(pinwire.RevokedError):
            peer.open_window(bad)
    with pytest.raises(TypeError, match="bytes"):
        peer.open_window(key.hex())
    assert peer.open_window(bytearray(key)).shape == (4,)


WINDOWS, READ, WRITE, SMALL = 3, 0, 2, 8


def ask(key, verb=READ, start=0, step=1, count=1, index=None, slot=0):
    fixed = verb, index is not None, slot, unseal(key).secret, start, step, count
    return struct.pack("BBxxI16sqqq", *fixed) + np.array(index or [], np.int64).tobytes()


def post(peer, table, offered=None):
    if offered is None:
        peer.write(MESSAGES, r.whole(table, space=WINDOWS))
    else:
        peer.poke(r.SLOTS, 1 << 3)
        frame = r.start(table, offered, flags=r.RTS | SMALL)
        peer.write(MESSAGES, frame[:1] + bytes([WINDOWS]) + frame[2:])
    peer.call()


def answer_to(peer):
    """The status and the payload, or None."""
    at = r.RINGS[MESSAGES]
    (size,) = struct.unpack_from("I", peer.memory, at)
    frame = peer.memory[at + 24 : at + 8 + size]
    return (frame[0], frame[8:]) if size else None


def test_a_request_made_by_hand_is_served_if_it_is_honest(wire):
    with Rogue(wire.listen()) as peer:
        array = bytearray(b"abcdefgh")
        key = peer.victim.expose(array, writable=True).key
        post(peer, ask(key, index=[7, 0]))
        assert eventually(lambda: answer_to(peer)) == (0, b"ha")
        post(peer, ask(key, WRITE, 6, 1, 2), 2)
        assert eventually(peer.has_answer)
        peer.write(r.BULK, r.data(b"XY"))
        peer.call()
        assert eventually(lambda: array == b"abcdefXY")


@pytest.mark.parametrize("slot", [0, 1, 2**32 - 1])
def test_a_request_without_the_secret_gets_no_data(wire, slot):
    with Rogue(wire.listen()) as peer:
        peer.victim.expose(b"abcdefgh")
        post(peer, ask(wire.pair()[0].expose(b"abcdefgh").key, slot=slot))
        assert eventually(lambda: answer_to(peer)) == (1, b"")


FORGED = {
    "past the end": {"start": 7, "count": 2},
    "before the start": {"start": -1},
    "backwards out": {"start": 1, "step": -1, "count": 3},
    "no step": {"step": 0, "count": 2**40},
    "a count that wraps": {"step": 4, "count": 2**62 + 1},
    "a negative count": {"count": -1},
    "a high index": {"index": [0, 8]},
    "a negative index": {"index": [-1]},
    "an unknown verb": {"verb": 3},
    "a short table": {"cut": 8},
    "half an index": {"index": [0], "cut": 4},
    "a write past the end": {"verb": WRITE, "index": [8], "offered": 1},
    "a write of too much": {"verb": WRITE, "start": 7, "offered": 2},
    "a write of too little": {"verb": WRITE, "count": 2, "offered": 1},
    "a write that is no offer": {"verb": WRITE},
    "a write to a read-only window": {"verb": WRITE, "offered": 1, "writable": False},
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_request_ends_the_connection(wire, name):
    fields, buffer = dict(FORGED[name]), np.zeros(24, np.uint8)
    cut, offered = fields.pop("cut", 0), fields.pop("offered", None)
    with Rogue(wire.listen()) as peer:
        key = peer.victim.expose(buffer[8:16], writable=fields.pop("writable", True)).key
        peer.write(r.BULK, r.data(b"X"))
        post(peer, ask(key, **fields)[: -cut or None], offered)
        with pytest.raises(pinwire.ProtocolError, match="outside its window"):
            peer.victim.recv(timeout=PATIENCE)
        assert not buffer.any() and answer_to(peer) is None
