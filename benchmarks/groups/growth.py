"""Each queue, pool and table at ten times its usual size. Both ends are in one process."""

import asyncio
import collections
import gc
import random
import time

import numpy as np

from benchmarks.harness.checks import expect
from benchmarks.harness.peers import PLAIN
from benchmarks.harness.rows import ALONE, Entry, Group, Row, at_most

SMALL = np.zeros(2)


def queued(near, far, size):
    for tag in range(size):
        near.send(SMALL, tag)
    return lambda: [far.recv(tag) for tag in reversed(range(size))]


def behind_others(near, far, size):
    for tag in range(2 * size):
        near.send(SMALL, tag // size << 32 | tag)
    return lambda: [far.recv(1 << 32, mask=0xFF << 32) for _ in range(size)]


def posted(near, far, size, mask=None):
    def work():
        requests = [far.irecv(tag << 8, mask=mask) for tag in range(size)]
        for tag in reversed(range(size)):
            near.send(SMALL, tag << 8)
        return [request.wait() for request in requests]

    return work


def posted_with_masks(near, far, size):
    return posted(near, far, size, (2**64 - 1) << 8)


def offered(near, far, size):
    def work():
        requests = [near.isend(SMALL, tag, sync=True) for tag in range(size)]
        for tag in reversed(range(size)):
            far.recv(tag)
        return [request.wait() for request in requests]

    return work


def targets_beside_sends(near, far, size):
    sources, targets = np.ones((2, size, 2))

    def work():
        requests = [near.isend(row, sync=True) for row in sources]
        return [far.recv_into(row) for row, _ in zip(targets, requests, strict=True)]

    return work


def cancelled(near, far, size):
    requests = [far.irecv(tag % 7) for tag in range(size)]
    random.Random(0).shuffle(requests)
    return lambda: [request for request in requests if request.cancel()]


def claims(near, far, size):
    for _ in range(2 * size):
        near.send(SMALL)
    far.probe(5, timeout=0.02)
    held = collections.deque(far.probe(claim=True, timeout=5) for _ in range(size))
    return lambda: [held.popleft().tag for _ in range(size)]


def probing_tasks(near, far, size):
    from pinwire import aio

    async def main():
        awaited = aio.Connection(far)
        tasks = [asyncio.create_task(awaited.probe(tag, timeout=None)) for tag in range(size)]
        for tag in range(size):
            await asyncio.sleep(0)
            near.send(SMALL, tag)
        return await asyncio.gather(*tasks)

    return lambda: asyncio.run(main())


def nearly_empty_pool(near, far, size):
    import pinwire

    pool = pinwire.Pool(8, "u1", size + 1)
    held = collections.deque(pool.get() for _ in range(size))
    return lambda: [held.append(pool.get(5)) or held.popleft().size for _ in range(size)]


def views_in_use(near, far, size):
    import pinwire

    arrays = [pinwire.empty(8) for _ in range(size)]
    return lambda: [near.send(array, copy=False) or far.recv() for array in arrays]


def windows(near, far, size):
    def work():
        exposed = [near.expose(SMALL) for _ in range(size)]
        return [window.close() for window in exposed]

    return work


def structure(near, far, size):
    source, target = ({str(key): np.ones(2) for key in range(size)} for _ in range(2))
    return lambda: (near.isend(source), far.recv_into(target).value)[1]


def measure(link, count, prepare, size):
    """The CPU time of every thread. A collection's cost depends on the whole process."""
    import pinwire

    near, far = pinwire.pair()
    with near, far:
        near.send(None), far.recv()
        work = prepare(near, far, size)
        gc.disable()
        start = time.process_time()
        results = work()
        seconds = time.process_time() - start
        gc.enable()
        expect(len(results) == size)
    return {"seconds": seconds}


def row(title, prepare, size=2000):
    return Row(
        f"grow-{prepare.__name__.replace('_', '-')}",
        f"{10 * size:,} {title}",
        Entry(PLAIN, measure, prepare=prepare, size=10 * size),
        at_most(15),
        {"a tenth as many": Entry(PLAIN, measure, prepare=prepare, size=size)},
        placement=ALONE,
        count=1,
    )


GROUPS = [
    Group(
        "growth",
        "Ten times the usual size: CPU time",
        [
            row("queued messages, newest first", queued),
            row("masked receives, behind other messages", behind_others),
            row("posted receives", posted),
            row("posted receives with a mask", posted_with_masks),
            row("sends that await a receive", offered),
            row("targets, beside as many pending sends", targets_beside_sends),
            row("cancelled receives", cancelled),
            row("claimed messages that are dropped", claims),
            row("tasks in `probe`", probing_tasks, 200),
            row("arrays of a pool that is nearly empty", nearly_empty_pool),
            row("views in use", views_in_use),
            row("windows", windows, 200),
            row("arrays in a target", structure),
        ],
    )
]
