"""A small send that found the queue full goes on when there is room again."""

from contextlib import suppress

import numpy as np
import pytest
from support.peers import PATIENCE, eventually, in_thread

import pinwire


def test_it_finishes_without_a_matching_receive(wire):
    near, far = wire.pair(max_queued_bytes="100k")
    near.send(b"1" * 60_000, 1)
    held = near.isend(b"2" * 60_000, 2)
    with pytest.raises(TimeoutError):
        held.wait(0.05)
    assert far.recv(1) == b"1" * 60_000
    held.wait(PATIENCE)
    near.close()
    assert list(far) == [b"2" * 60_000]


def test_only_as_many_go_on_as_there_is_room_for(wire):
    near, far = wire.pair(max_queued_bytes="100k")
    sends = [near.isend(bytes([tag]) * 60_000, tag) for tag in range(4)]
    for tag in range(3):
        assert far.recv() == bytes([tag]) * 60_000
        sends[tag + 1].wait(PATIENCE)
        assert pinwire.wait(sends[tag + 2 :], 0.02) == []


def test_order_holds_while_receives_race_with_the_fetching(wire):
    near, far = wire.pair(max_queued_bytes="20k")
    count = 400

    def produce():
        pinwire.wait_all([near.isend(np.full(500, number)) for number in range(count)], PATIENCE)

    producer = in_thread(produce)
    for number in range(count):
        assert np.array_equal(far.recv(timeout=PATIENCE), np.full(500, number))
    producer.result(PATIENCE)


def test_a_timeout_of_0_at_a_full_queue_still_reaches_a_posted_receive(wire):
    near, far = wire.pair(max_queued_bytes="100k")
    near.send(b"1" * 60_000, 1)
    with pytest.raises(TimeoutError):
        near.send(b"lost" * 15_000, 2, timeout=0)
    request = far.irecv(2)

    def is_taken():
        with suppress(TimeoutError):
            near.send(b"2" * 60_000, 2, timeout=0)
            return True

    assert eventually(is_taken)
    assert request.wait(PATIENCE) == b"2" * 60_000
