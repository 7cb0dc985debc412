"""`stats()` agrees with what was moved."""

import json
from collections import Counter

import pytest
from support.payloads import LARGE, MEDIUM, TINY, noise
from support.peers import PATIENCE

import pinwire


def test_messages_and_bytes_are_counted_by_direction_and_path(wire):
    a, b = wire.pair()
    messages, nbytes = Counter(), Counter()
    for size in (0, TINY, MEDIUM, LARGE, LARGE, LARGE, TINY):
        send = a.isend(noise(size))
        status = b.recv_into(bytearray(size))
        send.wait()
        assert send.status.path == status.path
        messages[status.path] += 1
        nbytes[status.path] += size
    paths = {path: {"messages": messages[path], "bytes": nbytes[path]} for path in messages}
    moved = {"messages": 7, "bytes": nbytes.total(), "paths": paths}
    nothing = {"messages": 0, "bytes": 0, "paths": {}}
    assert (a.stats()["sent"], a.stats()["received"]) == (moved, nothing)
    assert (b.stats()["sent"], b.stats()["received"]) == (nothing, moved)
    before = b.stats()
    b.close()
    emptied = {"registration_cache": None}
    assert b.stats() | emptied == before | emptied
    assert before == json.loads(json.dumps(before))


def test_only_messages_that_found_no_receive_are_unexpected(wire):
    a, b = wire.pair()
    receives = [b.irecv(), b.irecv()]
    for tag, size in enumerate([TINY, LARGE, TINY, MEDIUM, LARGE]):
        a.isend(noise(size), tag)
    pinwire.wait_all(receives)
    assert b.probe(4, timeout=PATIENCE)
    assert (b.stats()["unexpected"], b.stats()["queued"]) == (3, 3)
    b.recv()
    assert (b.stats()["unexpected"], b.stats()["queued"]) == (3, 2)


def test_withdrawn_operations_are_not_counted(wire):
    a, b = wire.pair()
    assert a.isend(noise(LARGE)).cancel()
    with pytest.raises(TimeoutError):
        b.recv(timeout=0)
    assert a.stats()["sent"]["messages"] == b.stats()["received"]["messages"] == 0
