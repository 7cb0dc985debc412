"""Many messages at once, and many connections."""

import random
import time

import numpy as np

from benchmarks.harness.checks import check, expect, filled, memory
from benchmarks.harness.peers import MPIS, PINWIRE
from benchmarks.harness.rows import KIB, MIB, Entry, Group, Row, at_most, each, up_to

BURST = 64
TAKEN = 5  # messages received between two readings of the clock


def bursts(link, count, **idiom):
    """The receiver answers each burst, and the sender waits for that."""
    block, answer = filled(8 * BURST, 1 + link.rank), filled(8, 0)
    arrays = list(block.reshape(BURST, 8))
    link.barrier()
    link.bursts(arrays, answer, 1 + count // 10, **idiom)
    if not link.first:
        block[:] = 0
    figures = link.timed(lambda: link.bursts(arrays, answer, count, **idiom), BURST * count)
    check(block, 1)
    return figures


def matching(link, count, queued):
    """Receives tags picked at random from the whole queue, which is refilled off the clock."""
    with link.connect() as conn:
        if not link.first:
            for tags in conn:
                for tag in tags.tolist():
                    conn.send(np.array([tag]), tag)
                conn.send(None, queued)
            return None

        def refill(tags):
            conn.send(np.array(tags))
            conn.recv(queued)  # sent last, so the rest are in the queue

        refill(range(queued))
        targets = np.zeros((TAKEN, 1), np.int64)
        recv_into, pick, elapsed = conn.recv_into, random.Random(0).sample, 0
        for _ in range(count):
            tags = pick(range(queued), TAKEN)
            wanted = list(zip(targets, tags, strict=True))
            start = time.perf_counter()
            for target, tag in wanted:
                recv_into(target, tag)
            elapsed += time.perf_counter() - start
            expect(targets.ravel().tolist() == tags)
            refill(tags)
    return {"seconds": elapsed / (TAKEN * count)}


def connections(link, count):
    """Both ends together, after enough traffic each way to touch every page of the rings."""
    arrays = [filled(size, 1) for size in (KIB, 64 * KIB, 4 * MIB)]

    def use(conn):
        for array, trips in zip(arrays, (2048, 64, 16), strict=True):
            steps = (conn.send, conn.recv_into) if link.first else (conn.recv_into, conn.send)
            for step in steps * trips:
                step(array)
            check(array, 1)
        return conn

    use(link.conn)  # what a process pays only once is left out
    link.barrier()
    before = memory()
    conns = [use(link.connect()) for _ in range(count)]
    link.barrier()
    grown = memory() - before
    grown += link.exchange(grown)
    for conn in conns:
        conn.close()
    return {"bytes": grown / count}


GROUPS = [
    Group(
        "bursts",
        "Bursts of 64 non-blocking messages: time per message",
        [
            Row(
                "burst-8B",
                "8 B",
                Entry(PINWIRE, bursts),
                at_most(0.5),
                each(MPIS, bursts, plain=True),
            ),
            Row(
                "burst-persistent",
                "8 B, by start_all beside persistent requests",
                Entry(PINWIRE, bursts, persistent=True),
                at_most(0.7),
                each(MPIS, bursts),
            ),
        ],
    ),
    Group(
        "scale",
        "Long queues and many connections",
        [
            Row(
                "match",
                "An exact-tag receive among 100,000 queued messages",
                Entry(PINWIRE, matching, queued=100_000),
                at_most(2),
                {"among 10": Entry(PINWIRE, matching, queued=10)},
                count=2000,
            ),
            Row(
                "connection",
                "Memory per busy connection, both ends together",
                Entry(PINWIRE, connections),
                up_to(2 * MIB, "2 MiB"),
                figure="bytes",
                count=16,
                rounds=1,
                new_processes=True,
            ),
        ],
    ),
]
