"""Promise 1: right bytes or an exception."""

import mmap
from contextlib import suppress

import numpy as np
import pytest
from support.stage import MIB, Flag, pattern, same, shared

import pinwire


def test_memory_mapped_again_at_one_address_sends_its_new_bytes(wire):
    near, far = wire.pair()
    addresses = []
    for number in range(1, 21):
        with mmap.mmap(-1, MIB) as source, mmap.mmap(-1, MIB) as target:
            np.frombuffer(source, np.uint8)[:] = number
            addresses.append(np.frombuffer(source, np.uint8).ctypes.data)
            request = near.isend(source)
            far.recv_into(target)
            request.wait()
            del request
            assert target[:] == bytes([number]) * MIB
    assert len(set(addresses)) < len(addresses)


@pytest.mark.parametrize("size", [8, 65_536, 3 * MIB])
def test_the_source_may_change_as_soon_as_send_returns(wire, size):
    def produce(conn):
        source = np.empty(size, np.uint8)
        for number in range(1, 21):
            source[:] = number
            conn.send(source)
            source[::-1] = 0

    conn, child = wire.spawn(produce)
    kept = list(conn)
    assert [(array.min(), array.max()) for array in kept] == [(n, n) for n in range(1, 21)]
    child.finish()


def test_a_send_that_times_out_in_mid_transfer_is_never_delivered(wire):
    """The sender spoils its source after each attempt, so a torn message would show."""
    size = 16 * MIB
    target = shared(size)

    def consume(conn):
        while (status := conn.recv_into(target)).tag:
            assert target.min() == target.max() == status.tag % 200 + 1
            conn.send(status.tag)

    conn, child = wire.spawn(consume)
    source = np.empty(size, np.uint8)
    halfway = delivered = 0
    timeout = 0.0005
    for number in range(1, 400):
        source[:] = value = number % 200 + 1
        try:
            conn.send(source, number, timeout=timeout)
        except TimeoutError:
            source[-MIB:] = 0
            halfway += target[0] == value
            timeout *= 1.5
        else:
            assert conn.recv() == number
            delivered += 1
            timeout /= 3
        if halfway >= 3 and delivered >= 2:
            break
    assert halfway and delivered
    conn.send(source, 0)
    child.finish()
    with pytest.raises(pinwire.PeerClosedError):
        conn.recv()


def test_cancelling_on_both_sides_at_random_delivers_exactly_the_finished_sends(wire):
    sizes = [100, 60_000, 70_000, MIB]
    finished = Flag()

    def produce(conn):
        random, sent = np.random.default_rng(1), []
        for number in range(1, 200):
            source = np.full(random.choice(sizes), number, np.uint8)
            request = conn.isend(source, number, sync=number % 3 == 0)
            with suppress(TimeoutError):
                request.wait(random.random() / 1000)
            if not request.cancel():
                request.wait()
                sent.append(number)
            source[:] = 0
        finished.set()
        conn.send(np.array(sent, np.uint8), 0)

    conn, child = wire.spawn(produce)
    random, received = np.random.default_rng(2), []
    while True:
        request = conn.irecv()
        with suppress(TimeoutError):
            request.wait(None if finished.is_set() else random.random() / 3000)
        if request.cancel():
            continue
        array, tag = request.wait(), request.status.tag
        if tag == 0:
            break
        assert array.min() == array.max() == tag
        received.append(tag)
    assert received and received == array.tolist()
    child.finish()


def test_a_received_array_is_not_recycled_while_a_view_of_it_lives(wire):
    near, far = wire.pair()
    views = []
    for seed in range(4):
        near.isend(pattern(2 * MIB, seed))
        views.append(far.recv()[MIB:])
    for seed, view in enumerate(views):
        assert same(view, pattern(2 * MIB, seed)[MIB:])
