"""`pinwire.multiprocessing` beside the standard module and faster-fifo."""

import multiprocessing
import os
import time
from pathlib import Path
from queue import Empty

import numpy as np

from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import Peer
from benchmarks.harness.rows import GIB, MIB, Entry, Group, Row, at_most, each, under, up_to

# Left to itself, malloc returns a peer's buffers to the kernel after each item.
TUNED = ("MALLOC_TRIM_THRESHOLD_", str(GIB)), ("MALLOC_MMAP_THRESHOLD_", str(32 * MIB))
OURS = Peer("pinwire", "replacements:Pinwire", ("pinwire",))
STANDARD = Peer("multiprocessing", "replacements:Standard", variables=TUNED)
FASTER_FIFO = Peer("faster-fifo", "replacements:FasterFifo", ("faster-fifo",), variables=TUNED)

BOTH_CORES = ((0, 1),)
SMALL = 256  # bytes: 64 float32
MAXSIZE = {SMALL: 1024, MIB: 16}

forking = multiprocessing.get_context("fork")


def together(count, *tasks):
    """Runs each task in a child, first to warm up and then on the clock.

    A task returns a check, to be made off the clock. Two tasks get a core each.
    """
    cores, barrier = sorted(os.sched_getaffinity(0)), forking.Barrier(len(tasks))
    times = forking.RawArray("d", 2 * len(tasks))

    def run(index):
        if len(tasks) == 2:
            os.sched_setaffinity(0, [cores[index]])
        tasks[index](20 + count // 10)
        barrier.wait(60)
        times[2 * index] = time.monotonic()
        verify = tasks[index](count)
        times[2 * index + 1] = time.monotonic()
        barrier.wait(60)
        if verify:
            verify()

    children = [forking.Process(target=run, args=[index]) for index in range(len(tasks))]
    for step in "start", "join":
        for child in children:
            getattr(child, step)()
    expect(not any(child.exitcode for child in children))
    return max(times) - min(times)


def through_queue(link, count, size, pairs, maxsize=None):
    queue = link.queue(MAXSIZE[size] if maxsize is None else maxsize, size)
    array = filled(size, 1).view(np.float32)
    item = {"step": 1, "array": array} if size == SMALL else array

    def produce(count):
        put = queue.put
        for _ in range(count):
            put(item)

    def consume(count):
        get = queue.get
        for _ in range(count):
            got = get()
        return lambda: check(got["array"] if size == SMALL else got, 1)

    elapsed = together(count, *[produce, consume] * pairs)
    return {"seconds": elapsed / (count * pairs), "elapsed": elapsed}


def pipe_echo(link, count):
    near, far = link.context.Pipe()

    def lead(count):
        for _ in range(count):
            near.send("a short string")
            got = near.recv()
        return lambda: expect(got == "a short string")

    def follow(count):
        for _ in range(count):
            far.send(far.recv())

    elapsed = together(count, lead, follow)
    return {"seconds": elapsed / count, "elapsed": elapsed}


def repeat(link, count, call, verify):
    def loop():
        for _ in range(count):
            results[0] = call()

    results = [call() for _ in range(3)][:1]
    figures = link.timed(loop, count)
    verify(results[0])
    return figures


def identity(value):
    return value


def round_trip(link, count, size):
    value = filled(size, 1) if size else 5
    with link.executor_class(1, link.context) as executor:
        verify = (lambda got: check(got, 1)) if size else (lambda got: expect(got == 5))
        return repeat(link, count, lambda: executor.submit(identity, value).result(), verify)


def pool_map(link, count):
    numbers = list(range(100_000))
    with link.context.Pool(2) as pool:
        return repeat(
            link, count, lambda: pool.map(abs, numbers), lambda got: expect(got == numbers)
        )


def start_pool(link, count):
    def start_and_close():
        pool = link.context.Pool(4)
        pool.close()
        pool.join()
        return [worker.exitcode for worker in pool._pool]

    return repeat(link, count, start_and_close, lambda codes: expect(not any(codes)))


def make_queue(link, count):
    return repeat(link, count, link.context.Queue, lambda queue: expect(queue.empty()))


def queue_memory():
    """The pages of this process's queues, whether or not it has them mapped."""
    total = 0
    for path in Path("/proc/self/fd").iterdir():
        if path.exists() and "pinwire-queue" in os.readlink(path):
            total += path.stat().st_blocks * 512
    return total


def drained(link, count, size, total):
    queue, array = link.context.Queue(), filled(size, 1)
    for _ in range(total // size):
        queue.put(array)
    expect(queue_memory() >= total)
    for _ in range(total // size):
        check(queue.get(), 1)
    return {"bytes": queue_memory()}


def waiting(link, count):
    start = time.process_time()
    try:
        link.context.Queue().get(timeout=2)
    except Empty:
        return {"percent": round(100 * (time.process_time() - start) / 2, 3)}


def timed_row(name, title, limit, work, peers=(STANDARD,), others=None, **arguments):
    ours, rivals = Entry(OURS, work, **arguments), each(peers, work, **arguments)
    return Row(
        name, title, ours, at_most(limit), rivals, others or {}, placement=BOTH_CORES, turns=3
    )


def queue_row(name, title, limit, **arguments):
    unbounded = {"pinwire, no maxsize": Entry(OURS, through_queue, maxsize=0, **arguments)}
    peers = STANDARD, FASTER_FIFO
    return timed_row(name, title, limit, through_queue, peers, unbounded, **arguments)


def once_row(name, title, target, figure, work, **arguments):
    entry = Entry(OURS, work, **arguments)
    settings = {"placement": BOTH_CORES, "count": 1, "rounds": 1, "new_processes": True}
    return Row(name, title, entry, target, figure=figure, **settings)


GROUPS = [
    Group(
        "mp-queues",
        "A queue of pinwire.multiprocessing: time per item",
        [
            queue_row("queue-dict", "A dict with 64 float32", 0.3, size=SMALL, pairs=1),
            queue_row("queue-1MiB", "1 MiB", 0.33, size=MIB, pairs=1),
            queue_row("queue-dict-4", "The dict, 4 to 4 on two cores", 0.5, size=SMALL, pairs=4),
            queue_row("queue-1MiB-4", "1 MiB, 4 to 4 on two cores", 0.5, size=MIB, pairs=4),
        ],
    ),
    Group(
        "mp-pools",
        "The pipe and the pools of pinwire.multiprocessing",
        [
            timed_row("pipe-echo", "A Pipe's round trip of a short string", 0.25, pipe_echo),
            timed_row(
                "executor-int", "An executor's round trip: an integer", 0.4, round_trip, size=0
            ),
            timed_row("executor-8MiB", "The same: 8 MiB", 0.1, round_trip, size=8 * MIB),
            timed_row("pool-map", "Pool.map of 100,000 integers", 1.0, pool_map),
            timed_row("pool-start", "Starting and closing a Pool of 4", 1.2, start_pool),
            Row(
                "queue-make",
                "Making a Queue",
                Entry(OURS, make_queue),
                up_to(1e-3, "1 ms"),
                others=each([STANDARD], make_queue),
                placement=BOTH_CORES,
            ),
        ],
    ),
    Group(
        "mp-idle",
        "What an idle queue costs",
        [
            once_row(
                "queue-empty",
                "Memory of an empty queue, after one item",
                up_to(MIB, "1 MiB"),
                "bytes",
                drained,
                size=SMALL,
                total=SMALL,
            ),
            once_row(
                "queue-drained",
                "Memory of a queue that once held 1 GiB",
                up_to(64 * MIB, "64 MiB"),
                "bytes",
                drained,
                size=MIB,
                total=GIB,
            ),
            once_row(
                "queue-waiting",
                "Percent of a core, waiting in get",
                under(1, "1"),
                "percent",
                waiting,
            ),
        ],
    ),
]
