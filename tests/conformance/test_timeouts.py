"""A call that times out leaves no trace."""

import time

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE, eventually


def succeeds(call):
    try:
        call()
    except TimeoutError:
        return False
    return True


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_receive_that_times_out_takes_no_later_message(wire, timeout):
    a, b = wire.pair()
    target = bytearray(4)
    a.send(b"other tag", 1)
    for receive in (b.recv, lambda tag, timeout: b.recv_into(target, tag, timeout=timeout)):
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            receive(2, timeout=timeout)
        assert time.monotonic() - began >= timeout
    a.send(b"late", 2)
    assert b.recv(2) == b"late"
    assert target == bytes(4)


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_send_that_times_out_is_never_delivered(wire, timeout):
    a, b = wire.pair()
    for size, sync in [(0, True), (TINY, True), (MEDIUM, True), (LARGE, False)]:
        with pytest.raises(TimeoutError):
            a.send(noise(size), sync=sync, timeout=timeout)
    a.send(b"next")
    assert b.recv() == b"next"
    assert not b.poll()


def test_small_sends_to_a_stopped_peer_arrive_only_if_they_returned(wire):
    def report(conn):
        conn.send(b"ready")
        conn.send(bytes(message[-1] for message in iter(lambda: bytes(conn.recv()), b"end")))

    conn, child = wire.spawn(report, max_queued_bytes="1 MiB")
    conn.recv()
    child.stop()
    accepted = [
        number
        for number in range(40)
        if succeeds(lambda: conn.send(np.full(MEDIUM, number, np.uint8), timeout=0.001))  # noqa: B023
    ]
    child.resume()
    conn.send(b"end")
    assert 4 <= len(accepted) < 40
    assert conn.recv() == bytes(accepted)
    child.finish()


@every_size
def test_a_timeout_of_0_receives_a_message_that_is_there(wire, size):
    a, b = wire.pair()
    a.isend(noise(size))
    assert b.probe(timeout=PATIENCE)
    target = np.zeros(size, np.uint8)
    assert eventually(lambda: succeeds(lambda: b.recv_into(target, timeout=0)))
    assert same(target, noise(size))
    assert not b.poll()


@every_size
def test_a_timeout_of_0_sends_to_a_receive_that_is_there(wire, size):
    a, b = wire.pair()
    receive = b.irecv()
    assert eventually(lambda: succeeds(lambda: a.send(noise(size), sync=True, timeout=0)))
    assert same(receive.wait(), noise(size))
    assert not b.poll()


@every_size
def test_a_wait_that_times_out_leaves_the_request_running(wire, size):
    a, b = wire.pair()
    receive = b.irecv()
    for timeout in (0, 0.005):
        with pytest.raises(TimeoutError):
            receive.wait(timeout)
    a.send(noise(size))
    assert same(receive.wait(), noise(size))


@pytest.mark.parametrize("eager_limit", [None, "8 MiB"])
def test_short_timeouts_on_both_sides_lose_and_repeat_nothing(wire, eager_limit):
    def insist(call):
        timeout = 2e-5
        while not succeeds(lambda: call(timeout)):  # noqa: B023
            timeout *= 1.5

    def send_all(conn):
        for seed in range(12):
            source = noise(2 << 20, seed)
            insist(lambda timeout: conn.send(source, timeout=timeout))  # noqa: B023

    conn, child = wire.spawn(send_all, eager_limit=eager_limit)
    target = np.empty(2 << 20, np.uint8)
    for seed in range(12):
        insist(lambda timeout: conn.recv_into(target, timeout=timeout))
        assert same(target, noise(2 << 20, seed))
    assert list(conn) == []
    child.finish()
