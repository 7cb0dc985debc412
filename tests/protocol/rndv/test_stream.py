"""Streams through shared memory: the chunk that is copied early, and the pages that they use."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.peers import PATIENCE, eventually, in_thread
from support.stage import MIB, pattern, same

import pinwire


@pytest.fixture
def ends():
    near, far = pinwire.pair(cma="off")
    with near, far:
        yield near, far


def test_a_waiting_send_is_whole_after_another_has_used_the_lane(ends):
    near, far = ends
    waiting = in_thread(lambda: near.send(pattern(MIB, 1), 1))
    assert far.probe(1, timeout=PATIENCE) and not far.probe(2, timeout=0.02)
    request = near.isend(pattern(MIB, 2), 2)
    assert same(far.recv(2, timeout=PATIENCE), pattern(MIB, 2))
    assert same(far.recv(1, timeout=PATIENCE), pattern(MIB, 1))
    request.wait(PATIENCE)
    waiting.result()


def test_a_send_that_timed_out_leaves_no_bytes_for_the_next(ends):
    near, far = ends
    with pytest.raises(TimeoutError):
        near.send(pattern(MIB, 1), timeout=0.01)
    request = near.isend(pattern(MIB, 2))
    assert same(far.recv(timeout=PATIENCE), pattern(MIB, 2))
    request.wait(PATIENCE)


def test_a_new_connection_reuses_its_first_pages(wire):
    def stream():
        near, far = pinwire.pair(cma="off")
        target = np.zeros(80 << 10, np.uint8)
        for seed in range(16):
            request = far.irecv_into(target)
            near.send(pattern(target.size, seed), timeout=PATIENCE)
            assert eventually(request.done) and same(target, pattern(target.size, seed))
        smaps = Path("/proc/self/smaps").read_text()
        resident = re.findall(r"/memfd:pinwire \(deleted\)\n(?:.*\n)*?Rss: +(\d+)", smaps)
        assert 128 <= max(map(int, resident)) < 320

    wire.fork(stream).finish()
