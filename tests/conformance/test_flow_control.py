"""When a sender goes ahead of its receiver, and when it is held back."""

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, noise, same
from support.peers import PATIENCE

import pinwire


@pytest.mark.parametrize(("count", "size"), [(1024, 8), (4, 64 << 10)])
def test_small_sends_do_not_wait_even_for_a_stopped_receiver(wire, count, size):
    def receive_rounds(conn):
        for _ in range(3):
            conn.send(b"ready")
            assert all(same(conn.recv(), noise(size, seed)) for seed in range(count))

    conn, child = wire.spawn(receive_rounds)
    for _ in range(3):  # wherever the last round left the ring
        conn.recv()
        child.stop()
        for seed in range(count):
            conn.send(noise(size, seed), timeout=PATIENCE)
        child.resume()
    child.finish()


@pytest.mark.parametrize("limit", [0, 1000, 64 << 10, 3 << 20])
def test_eager_limit_is_the_largest_send_that_does_not_wait(wire, limit):
    a, b = wire.pair(eager_limit=limit)
    a.send(noise(limit), timeout=PATIENCE)
    with pytest.raises(TimeoutError):
        a.send(noise(limit + 1), timeout=0.01)
    assert same(b.recv(), noise(limit))


def test_the_sender_is_held_back_at_the_receivers_max_queued_bytes(wire):
    a, b = wire.pair(far={"max_queued_bytes": 10 * MEDIUM})
    for _ in range(3):  # receiving makes the room again
        sends = [a.isend(noise(MEDIUM, tag), tag) for tag in range(30)]
        assert b.probe(29, timeout=PATIENCE)
        pinwire.wait_all(sends[:4], PATIENCE)
        assert sum(send.done() for send in sends) <= 10
        with pytest.raises(TimeoutError):
            a.send(noise(MEDIUM), timeout=0.005)
        assert all(same(b.recv(), noise(MEDIUM, tag)) for tag in range(30))
        pinwire.wait_all(sends, PATIENCE)


def test_discarding_makes_room_too(wire):
    a, b = wire.pair(max_queued_bytes=4 * MEDIUM)
    for _ in range(20):
        a.send(noise(MEDIUM), timeout=PATIENCE)
        b.probe(claim=True, timeout=PATIENCE).discard()
        b.send(b"go on")
        a.recv()


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_wanted_tag_is_reached_behind_a_full_queue(wire, room):
    a, b = wire.pair(max_queued_bytes=room)
    sizes = [TINY, 3000] * 300 + [LARGE]
    sends = [a.isend(noise(size, seed), 1) for seed, size in enumerate(sizes)]
    sends.append(a.isend(b"wanted", 2))
    assert b.recv(2, timeout=PATIENCE) == b"wanted"
    assert all(same(b.recv(), noise(size, seed)) for seed, size in enumerate(sizes))
    pinwire.wait_all(sends, PATIENCE)


def test_two_sides_that_fill_their_rings_before_receiving_do_not_deadlock(wire):
    def flood(conn):
        for seed in range(100):
            conn.send(noise(60_000, seed), timeout=PATIENCE)
        assert all(same(conn.recv(), noise(60_000, seed)) for seed in range(100))

    conn, child = wire.spawn(flood)
    flood(conn)
    child.finish()


def test_thousands_of_answers_in_both_directions_do_not_deadlock(wire):
    def flood(conn):
        targets = np.zeros((1500, 1), np.int64)
        sends = [conn.isend(np.array([number]), sync=True) for number in range(1500)]
        receives = [conn.irecv_into(target) for target in targets]
        pinwire.wait_all(sends + receives, PATIENCE)
        assert targets.ravel().tolist() == list(range(1500))

    conn, child = wire.spawn(flood)
    flood(conn)
    child.finish()
