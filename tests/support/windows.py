"""Windows to test with, and owners for them in other processes."""

import time

import numpy as np
import pytest

import pinwire
from support.payloads import noise
from support.peers import PATIENCE

ROW = 4096
every_verb = pytest.mark.parametrize("verb", ["read", "write"])


def blocks(count, seed=0, size=ROW):
    return noise(count * size, seed).reshape(count, size)


def shuffled(count, seed=0):
    return np.random.default_rng(seed).permutation(count)


def in_memory(array, kind):
    """A copy in "private" or "shared" memory."""
    copy = np.empty_like(array) if kind == "private" else pinwire.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def opened(ends, arrays, **keywords):
    """The first end's window, and the second end's view of it."""
    window = ends[0].expose(arrays, **{"writable": True} | keywords)
    return window, ends[1].open_window(window.key)


def spawn_owner(wire, arrays, before=None, then=None, **options):
    """Returns our connection, the remote window and the child, which serves until we close."""

    def own(conn):
        if before:
            before()
        conn.send(conn.expose(arrays, writable=True).key)
        if then:
            then(conn)
        for _ in conn:
            pass

    conn, child = wire.spawn(own, **options)
    return conn, conn.open_window(conn.recv(timeout=PATIENCE)), child


def stays_blank(array, meanwhile=lambda: None):
    array[...] = 0
    meanwhile()
    time.sleep(0.01)
    return not array.any()
