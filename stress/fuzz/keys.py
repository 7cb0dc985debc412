"""Packed keys and window keys. Most inputs get a right checksum, to reach what lies behind it."""

import functools

import numpy as np

import pinwire
from pinwire._api.rma.rkey import _digest
from pinwire._memory.domain import rkey
from pinwire.memory import open_domain
from stress.fuzz.victims import outcome

PACKED, WINDOW, UNSEALED = 0, 1, 2
CONTENT = np.arange(64, dtype=np.float32).reshape(8, 8)


@functools.cache
def scene():
    domain, (near, far) = open_domain(cache="no"), pinwire.pair()
    arrays = (CONTENT.copy(), [np.zeros((2, 3), [("x", "u1", 2), ("y", "M8[s]")])] * 2)
    windows = [far.expose(array) for array in arrays]
    with domain.register(CONTENT) as region:
        return domain, near, far, region.pack_key(), [window.key for window in windows]


*_, _PACKED_KEY, _WINDOW_KEYS = scene()
SEEDS = [bytes([PACKED]) + _PACKED_KEY[:-4], bytes([UNSEALED]) + _PACKED_KEY]
SEEDS += [bytes([WINDOW]) + key[:-16] for key in _WINDOW_KEYS]


def feed(data):
    domain, conn, *_ = scene()
    kind, key = data[0] % 3 if data else UNSEALED, data[1:]
    if kind != UNSEALED:
        key += rkey._checksum(key) if kind == PACKED else _digest(key)
    unpacked, opened = outcome(domain.unpack_key, key), outcome(conn.open_window, key)
    assert {unpacked, opened} <= {"accepted", "RevokedError"} and not conn.closed
    assert (opened == "accepted") == (key in _WINDOW_KEYS)
    return min(unpacked, opened, key=str.lower)
