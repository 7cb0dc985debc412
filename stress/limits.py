"""Each stated limit: refused quickly above it, and linear in cost below it."""

import argparse
import gc
import mmap
import time
from contextlib import ExitStack, contextmanager

import numpy as np
from support.peers import PATIENCE, unique_address
from support.stage import MIB
from support.values import carry

import pinwire
from pinwire.memory import RegistrationCache, Span
from stress import caps

MOST_RATIO = 25  # for ten times the size: caches explain up to this, and a square would give 100
PAGE = mmap.PAGESIZE


def nested(depth, value=0):
    for _ in range(depth):
        value = [value]
    return value


def doubled(times):
    """Few objects, and 2**times items."""
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


def cycle():
    value = []
    value.append(value)
    return value


@contextmanager
def ends(**options):
    near, far = pinwire.pair(**options)
    try:
        yield near, far
    finally:
        near._abort()
        far._abort()


def untouched(size):
    """Zeros that take no memory."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)


# Above the limits. Each of these sets a scene, and returns the call that must be refused.


def sending(make):
    return lambda stack: (stack.enter_context(ends())[0].send, make())


def receiving(size, **options):
    def prepare(stack):
        near, far = stack.enter_context(ends(**options))
        near.isend(np.broadcast_to(np.uint8(0), size))
        return (lambda: far.recv(timeout=PATIENCE),)

    return prepare


def full_queue(stack):
    near, far = stack.enter_context(ends(max_queued_bytes=MIB))
    far.irecv(1)

    def fill():
        for _ in range(40):
            near.send(bytes(32 << 10), timeout=0.05)

    return (fill,)


def too_many_offers(stack):
    near, far = stack.enter_context(ends())
    requests = [near.isend(None, tag, sync=True) for tag in range(32_769)]
    assert far.probe(32_767, timeout=PATIENCE)

    def receive_last():
        try:
            far.recv(32_768, timeout=0.05)
        finally:
            far.recv(0, timeout=PATIENCE)
            far.recv(32_768, timeout=PATIENCE)  # its turn has come
            requests[-1].wait(PATIENCE)

    return (receive_last,)


def tagged(tag):
    return lambda stack: (stack.enter_context(ends())[0].send, None, tag)


def calling(*call):
    return lambda stack: call


LIMIT = pinwire.LimitError
# What, the error, the most CPU seconds, and the scene. Counting items takes time by itself.
ABOVE = [
    ("nesting of 201", LIMIT, 0.05, sending(lambda: nested(201))),
    ("nesting of 5,000", LIMIT, 0.05, sending(lambda: nested(5000))),
    ("a cycle", LIMIT, 0.05, sending(cycle)),
    ("a tag of 2**96", ValueError, 0.05, tagged(2**96)),
    ("a message over 64 GiB", LIMIT, 0.05, receiving(2**36 + 1)),
    ("a message over max_message_bytes", LIMIT, 0.05, receiving(MIB + 1, max_message_bytes=MIB)),
    ("a queue over max_queued_bytes", TimeoutError, 0.05, full_queue),
    ("a pool of 2**20 + 1", ValueError, 0.05, calling(pinwire.Pool, 1, "uint8", 2**20 + 1)),
    ("a shared array of 1 PiB", MemoryError, 0.05, calling(pinwire.empty, 2**50, "uint8")),
    ("65 dimensions", ValueError, 0.05, calling(pinwire.empty, (1,) * 65)),
    ("a name of 99 bytes", ValueError, 0.05, calling(pinwire.listen, "shm://" + "x" * 99)),
    ("send 32,769 that awaits a receive", TimeoutError, 0.05, too_many_offers),
]
ABOVE_AND_LARGE = [
    ("16,000,001 items", LIMIT, 1, sending(lambda: [0] * 16_000_001)),
    ("2**60 items in 61 lists", LIMIT, 2, sending(lambda: doubled(60))),
    ("a str of 4 GiB", LIMIT, 0.05, sending(lambda: str(untouched(2**32), "ascii"))),
]


# Below them. Each of these returns the work for one size.


def carrying(make, times=1):
    def prepare(stack, size):
        pair, value = stack.enter_context(ends()), make(size)
        return lambda: [carry(pair, value) for _ in range(times)]

    return prepare


def filling(stack, size):
    pair, source, target = stack.enter_context(ends(cma="off")), *np.ones((2, size), np.uint8)

    def work():
        pinwire.wait_all([pair[0].isend(source), pair[1].irecv_into(target)], PATIENCE)

    return work


def queueing(sync):
    def prepare(stack, size):
        near, far = stack.enter_context(ends())

        def work():
            requests = [near.isend(None, tag, sync=sync) for tag in range(size)]
            for tag in reversed(range(size)):
                far.recv(tag, timeout=PATIENCE)
            pinwire.wait_all(requests, PATIENCE)

        return work

    return prepare


def posting(stack, size):
    near, far = stack.enter_context(ends())

    def work():
        requests = [far.irecv(tag) for tag in range(size)]
        for tag in reversed(range(size)):
            near.send(None, tag, timeout=PATIENCE)
        pinwire.wait_all(requests, PATIENCE)

    return work


def pooling(stack, size):
    def work():
        pool = pinwire.Pool(8, "uint8", size)
        return [pool.get(PATIENCE) for _ in range(size)]

    return work


def reading_rows(stack, size):
    near, far = stack.enter_context(ends())
    remote = near.open_window(far.expose(np.ones((size, 64), np.uint8)).key)
    local, rows = np.ones((size, 64), np.uint8), np.random.default_rng(0).permutation(size)
    return lambda: remote.read(local, rows, timeout=PATIENCE)


def registering(stack, size):
    memory = np.frombuffer(mmap.mmap(-1, 2 * size * PAGE, mmap.MAP_PRIVATE), np.uint8)

    def work():
        base = memory.ctypes.data
        with RegistrationCache(id, id, max_entries=size // 2) as cache:
            for number in range(size):
                cache.acquire(Span(base + 2 * number * PAGE, PAGE)).release()

    return work


def connecting(stack, size):
    listener = stack.enter_context(pinwire.listen(unique_address()))

    def work():
        conns = [pinwire.connect(listener.address) for _ in range(size)]
        for conn in conns + [listener.accept(PATIENCE) for _ in range(size)]:
            conn.close()

    return work


def arrays(make):
    return lambda size: {str(number): make(4, "uint8") for number in range(size)}


# What, the larger size, whether --quick may shrink it, and the work.
BELOW = [
    ("nesting", 200, False, carrying(nested, 200)),
    ("dimensions", 60, False, carrying(lambda size: np.zeros((1,) * size), 1000)),
    ("items", 15_000_000, True, carrying(lambda size: [0] * size)),
    ("keys of a dict", 1_000_000, True, carrying(lambda size: dict.fromkeys(range(size)))),
    ("arrays in a structure", 200_000, True, carrying(arrays(np.zeros))),
    ("shared arrays in a structure", 200_000, True, carrying(arrays(pinwire.empty))),
    ("bytes of a str", 400 * MIB, True, carrying(lambda size: "x" * size)),
    ("bytes of an array", 1000 * MIB, True, filling),
    ("queued messages", 500_000, True, queueing(False)),
    ("sends that await a receive", 32_000, True, queueing(True)),
    ("posted receives", 200_000, True, posting),
    ("arrays of a pool", 200_000, True, pooling),
    ("rows of a window", 1_000_000, True, reading_rows),
    ("registrations", 20_000, True, registering),
    ("connections", 200, False, connecting),
]


def cpu_seconds(function, *args):
    """Of every thread. A collection's cost depends on the whole process, so there is none."""
    gc.collect()
    gc.disable()
    try:
        start = time.process_time()
        function(*args)
        return time.process_time() - start
    finally:
        gc.enable()


def check_above(what, error, most, prepare):
    def refuse(function, *args):
        try:
            function(*args)
        except error:
            return
        raise AssertionError(f"{what} was not refused")

    with ExitStack() as stack:
        seconds = cpu_seconds(refuse, *prepare(stack))
    print(f"{what}: {error.__name__} in {seconds * 1000:.2f} ms" + " SLOW" * (seconds > most))
    return seconds <= most


def check_below(what, size, prepare):
    costs = []
    for each in (size // 10, size):
        with ExitStack() as stack:
            work = prepare(stack, each)
            costs.append(min(cpu_seconds(work) for _ in range(3)))
    ratio = costs[1] / costs[0]
    verdict = " STEEP" * (ratio > MOST_RATIO)
    print(f"{size:,} {what}: {costs[1] * 1000:.1f} ms, {ratio:.1f} times a tenth's cost{verdict}")
    return ratio <= MOST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes only")
    quick = parser.parse_args().quick
    caps.cap(1200, 12 * caps.GIB)
    gc.freeze()
    passed = [check_above(*case) for case in ABOVE + ABOVE_AND_LARGE * (not quick)]
    for what, size, may_shrink, prepare in BELOW:
        # At these sizes, a tenth of the bytes would fit in a cache and be many times cheaper.
        if not (quick and what.startswith("bytes")):
            passed.append(check_below(what, size // 20 if quick and may_shrink else size, prepare))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
