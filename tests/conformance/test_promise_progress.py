"""Promise 5: a posted request lets the peer's call finish, even while its owner holds the GIL."""

import os

import numpy as np
import pytest
from support.peers import PATIENCE, eventually
from support.stage import MIB, hold_gil, pattern, same

import pinwire

MESSAGES = {
    "tiny": lambda: [pattern(8)],
    "large": lambda: [pattern(9 * MIB)],
    "strided": lambda: [pattern(2 * MIB)[::2]],
    "more than the rings hold": lambda: [pattern(60_000, seed) for seed in range(40)],
    "many offers": lambda: [pattern(70_000, seed) for seed in range(400)],
}


@pytest.fixture
def gate(cleanup):
    """A pipe: the child holds the GIL until the test writes to it."""
    ends = os.pipe()
    for fd in ends:
        cleanup.callback(os.close, fd)
    return ends


@pytest.mark.parametrize("name", MESSAGES)
def test_posted_receives_take_messages(wire, gate, name):
    arrays = MESSAGES[name]()

    def receive(conn):
        targets = [np.zeros(array.shape, np.uint8) for array in arrays]
        requests = [conn.irecv_into(target, 1) for target in targets]
        requests += [conn.irecv(2) for _ in arrays]
        conn.send("posted")
        hold_gil(gate[0])
        assert all(map(same, targets, arrays))
        assert all(map(same, pinwire.wait_all(requests)[len(arrays) :], arrays))

    conn, child = wire.spawn(receive)
    conn.recv()
    for tag in (1, 2):
        for array in arrays:
            conn.send(array, tag, sync=array is arrays[-1], timeout=PATIENCE)
    os.write(gate[1], b"x")
    child.finish()


@pytest.mark.parametrize("name", MESSAGES)
def test_posted_sends_go_out_though_their_requests_were_dropped(wire, gate, name):
    def send(conn):
        for array in MESSAGES[name]():
            conn.isend(array)
        hold_gil(gate[0])

    conn, child = wire.spawn(send, max_queued_bytes="1 MiB")
    for array in MESSAGES[name]():
        assert same(conn.recv(timeout=PATIENCE), array)
    os.write(gate[1], b"x")
    child.finish()


def test_a_posted_receive_is_reached_behind_messages_that_nobody_wants_yet(wire, gate):
    def receive(conn):
        request = conn.irecv(2)
        conn.send("posted")
        hold_gil(gate[0])
        assert same(request.wait()["a"], pattern(MIB))
        assert all(same(conn.recv(1), pattern(60_000, seed)) for seed in range(30))

    conn, child = wire.spawn(receive, max_queued_bytes="1 MiB")
    conn.recv()
    for seed in range(30):
        conn.isend(pattern(60_000, seed), 1)
    conn.send({"a": pattern(MIB), "b": 1}, 2, timeout=PATIENCE)
    os.write(gate[1], b"x")
    child.finish()


def test_requests_on_both_sides_finish_while_neither_owner_waits_for_them(wire):
    def exchange(conn, seed):
        target = np.zeros(4 * MIB, np.uint8)
        conn.irecv_into(target, 1)
        conn.isend(pattern(4 * MIB, seed), 1)
        return target

    near, far = wire.pair()
    first, second = exchange(near, 1), exchange(far, 2)
    assert eventually(lambda: same(first, pattern(4 * MIB, 2)))
    assert eventually(lambda: same(second, pattern(4 * MIB, 1)))
