"""`recv` uses its large buffers again, but never one that can still be seen."""

import resource

import numpy as np
import pytest
from support.payloads import LARGE, noise, same

import pinwire


def test_a_loop_of_large_receives_touches_no_new_pages(wire):
    a, b = wire.pair(cma="get")
    sent = noise(LARGE)

    def faults_in(rounds):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(rounds):
            a.isend(sent)
            b.recv()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults_in(3)
    fresh = 50 * LARGE // resource.getpagesize()
    assert faults_in(50) < fresh / 10


HOLDERS = {
    "array": lambda array: array,
    "slice": lambda array: array[:][::-1][::-1],
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
    "frombuffer": lambda array: np.frombuffer(array, np.uint8),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_buffer_that_is_still_in_use_is_not_used_again(wire, holder):
    a, b = wire.pair()
    held = {}
    for seed in range(12):
        a.isend(noise(LARGE, seed))
        view = HOLDERS[holder](b.recv())
        if seed % 3 == 0:
            held[seed] = view
    a.close()
    b.close()
    assert all(same(np.asarray(view), noise(LARGE, seed)) for seed, view in held.items())


def test_a_request_and_a_mismatch_hold_their_buffers(wire):
    a, b = wire.pair()
    unread = b.irecv()
    a.send(noise(LARGE, 1))
    a.isend(noise(LARGE, 2))
    with pytest.raises(pinwire.MismatchError) as caught:
        b.recv_into(bytearray(1))
    for _ in range(4):
        a.isend(noise(LARGE))
        b.recv()
    assert same(unread.wait(), noise(LARGE, 1))
    assert same(caught.value.value, noise(LARGE, 2))


def test_a_forked_child_keeps_its_copy_of_a_received_array(wire):
    a, b = wire.pair()
    a.isend(noise(LARGE, 1))
    held = [b.recv()]

    def check(conn):
        conn.recv()
        assert same(held[0], noise(LARGE, 1))

    conn, child = wire.spawn(check)
    held.clear()
    a.isend(noise(LARGE, 2))
    b.recv()
    conn.send(b"look")
    child.finish()
