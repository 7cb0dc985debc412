"""Tables, dtypes and skeletons. An input is a way to receive, a table's size, and a message."""

import struct
from collections import OrderedDict

import numpy as np
from support import rogue as r

import pinwire
from stress.fuzz.victims import Rogue, outcome


def samples():
    tied = np.arange(4.0)
    return [
        np.ones((2, 3), np.int16),
        np.zeros(2, [("x", "M8[s]"), ("y", "u1", 2)]),
        {"a": [tied, tied], "b": np.ones((0, 2))},
        [b"bytes", bytearray(3), np.int16(3), np.array(["ab"])],
        OrderedDict(a=(None, True, 1.5), b={(1, "k"): 2**70, "\ud800": 1j}),
        np.array(["s", "text"], "T"),
    ]


def record(value):
    """The size of the table, and the table and payload, as a real sender writes them."""
    with Rogue() as peer:
        peer.victim.send(value)
        ring = r.RINGS[r.MESSAGES]
        size, _, table_size = struct.unpack_from("I4xHH", peer.memory, ring)
        return bytes([table_size // 8]) + peer.memory[ring + 24 : ring + 8 + size]


SEEDS = [bytes([number]) + record(value) for number, value in enumerate(samples())]
SEEDS += [bytes([128 + seed[0]]) + seed[1:] for seed in SEEDS[:4]]


def receive(conn, way):
    if way < 128:
        conn.recv(timeout=0)
    else:
        targets = [*samples()[:4], bytearray(64), np.ones(16, np.int16)[::2]]
        conn.recv_into(targets[(way - 128) % 6], partial=way >= 192, timeout=0)


def feed(data):
    if len(data) < 2:
        return "short"
    table_size = 2 + 8 * data[1]
    with Rogue() as peer:
        peer.write(r.MESSAGES, r.whole(data[2:table_size], data[table_size:]))
        result = outcome(receive, peer.victim, data[0])
        assert peer.victim.closed == (result == pinwire.ProtocolError.__name__)
    return result
