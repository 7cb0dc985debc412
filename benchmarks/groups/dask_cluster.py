"""A local Dask cluster on pinwire, beside the same on Dask's TCP."""

import operator
import time

import numpy as np

from benchmarks.groups.examples import BOTH_CORES
from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import Peer
from benchmarks.harness.rows import MIB, Entry, Group, Row, at_most

OURS = Peer("pinwire", "dask_cluster:Pinwire", ("pinwire", "distributed"))
TCP = Peer("Dask's TCP", "dask_cluster:Tcp", ("distributed",))
CHUNK = 4096  # a square of float64 with this side has 128 MiB
TASKS = 10_000


def time_turns(link, count, prepare, run, verify):
    """Times only `run`, after a warm-up. The cluster forgets each result before the next run."""
    times = []
    for _ in range(1 + count):
        source = prepare()
        start = time.monotonic()
        result = run(source)
        times.append(time.monotonic() - start)
        verify(result)
        del source, result
        while any(link.client.run(lambda dask_worker: len(dask_worker.data)).values()):
            time.sleep(0.01)
    return {"seconds": sum(times[1:]) / count}


def finished(work):
    from distributed import wait

    wait(work)
    return work


def transfer(link, count):
    """One worker makes the array, and a task that only returns it runs on the other."""

    def on(worker, *call):
        return finished(link.client.submit(*call, workers=link.workers[worker], pure=False))

    return time_turns(
        link,
        count,
        lambda: on(0, filled, 256 * MIB, 1),
        lambda source: on(1, np.asarray, source),
        lambda moved: on(1, check, moved, 1).result(),
    )


def matrix(link):
    """Four chunks, each full of its number. A worker has one row of them."""
    import dask.array as da

    def chunk(row, column):
        shape, value = (CHUNK, CHUNK), 2.0 * row + column
        made = link.client.submit(np.full, shape, value, workers=link.workers[row], pure=False)
        return da.from_delayed(finished(made), shape, float)

    rows = [[chunk(row, column) for column in range(2)] for row in range(2)]
    return finished(da.block(rows).persist())


def transpose_sum(link, count):
    return time_turns(
        link,
        count,
        lambda: matrix(link),
        lambda x: (x + x.T).sum().compute(),
        lambda total: expect(total == 12 * CHUNK**2),
    )


def rechunk(link, count):
    """From squares to columns of the same size, each of which needs data from both workers."""
    sums = np.repeat([2 * CHUNK, 4 * CHUNK], CHUNK)
    return time_turns(
        link,
        count,
        lambda: matrix(link),
        lambda x: finished(x.rechunk((2 * CHUNK, CHUNK // 2)).persist()),
        lambda y: expect((y.sum(axis=0).compute() == sums).all()),
    )


def tiny_tasks(link, count):
    client, sizes = link.client, iter([TASKS // 20, *[TASKS] * count])
    return time_turns(
        link,
        count,
        lambda: range(next(sizes)),
        lambda numbers: client.gather(client.map(operator.neg, numbers, pure=False)),
        lambda results: expect(results == list(range(0, -len(results), -1))),
    )


def row(name, title, work, target, count):
    rivals = {TCP.name: Entry(TCP, work)}
    ours = Entry(OURS, work)
    return Row(
        name, title, ours, at_most(target), rivals, placement=BOTH_CORES, count=count, rounds=5
    )


GROUPS = [
    Group(
        "dask",
        "A local Dask cluster of two workers",
        [
            row("dask-transfer", "256 MiB from one worker to the other", transfer, 0.5, 3),
            row("dask-transpose", "`(x + x.T).sum()`, in 128 MiB chunks", transpose_sum, 0.8, 2),
            row("dask-rechunk", "A rechunk, in 128 MiB chunks", rechunk, 0.8, 2),
            row("dask-tiny", "10,000 tiny tasks", tiny_tasks, 1.05, 1),
        ],
    )
]
