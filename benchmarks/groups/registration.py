"""The registration cache, with its memory monitor on."""

import mmap
import random
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness.checks import expect, filled
from benchmarks.harness.peers import PLAIN
from benchmarks.harness.rows import ALONE, MIB, Entry, Group, Row, Target, at_most, up_to

PINNED = 4 * MIB


def expect_hits(cache, count):
    """Without its monitor the cache keeps no idle entry, and every acquire is a miss."""
    hits = cache.stats()["hits"]
    if hits != count:
        raise AssertionError(f"{hits} of {count} acquires were hits; see `pinwire info`")


def pin_cached(link, count):
    from pinwire.memory import RegistrationCache, Span
    from tests.support.uring import Ring

    array = filled(PINNED, 1)
    key = Span(array.ctypes.data, PINNED)
    with Ring(1) as ring, closing(RegistrationCache(ring.register, ring.deregister)) as cache:
        acquire = cache.acquire

        def loop():
            for _ in range(count):
                acquire(key).release()

        acquire(key).release()
        figures = link.timed(loop, count)
        expect_hits(cache, count)
        with acquire(key) as lease:
            expect(ring.read(lease.handle, key.address, PINNED) == array.tobytes())
    return figures


def pin_each_time(link, count):
    from pinwire.memory import Span
    from tests.support.uring import Ring

    array = filled(PINNED, 1)
    key = Span(array.ctypes.data, PINNED)
    with Ring(1) as ring:

        def loop():
            for _ in range(count):
                ring.deregister(ring.register(key))

        figures = link.timed(loop, count)
        expect(ring.read(ring.register(key), key.address, PINNED) == array.tobytes())
    return figures


def hit_among(link, count, entries):
    """Acquires and releases pages picked at random. An entry's handle is its address."""
    from pinwire.memory import RegistrationCache, Span

    page = mmap.PAGESIZE
    mapping = mmap.mmap(-1, entries * page, mmap.MAP_PRIVATE)
    base = np.frombuffer(mapping, np.uint8).ctypes.data
    addresses = range(base, base + entries * page, page)
    cache = RegistrationCache(lambda key: key.address, lambda handle: None, max_entries=entries)
    with closing(cache):
        acquire = cache.acquire
        for address in addresses:
            acquire(Span(address, page)).release()
        expect(cache.stats()["entries"] == entries)
        keys = [Span(address, page) for address in random.Random(0).choices(addresses, k=count)]
        start = time.perf_counter()
        for key in keys:
            acquire(key).release()
        elapsed = time.perf_counter() - start
        expect_hits(cache, count)
        for key in keys[:100]:
            with acquire(key) as lease:
                expect(lease.handle == key.address)
    return {"seconds": elapsed / count}


def miss_on_old_kernel(link, count, mappings, arrays_first):
    """The kernel lists mappings by address, and what was mapped first lies highest."""
    from pinwire._linux import maps
    from pinwire.memory import RegistrationCache

    def make_arrays():
        return [mmap.mmap(-1, 200_000, mmap.MAP_PRIVATE) for _ in range(count)]

    arrays = make_arrays() if arrays_first else []
    missing = mappings - len(Path(maps.PATH).read_text().splitlines())
    others = [mmap.mmap(-1, 200_000) for _ in range(missing)]
    arrays = arrays or make_arrays()
    unknown_request = mock.patch.object(maps, "_PROCMAP_QUERY", 0xC06866FF)
    with unknown_request, closing(RegistrationCache(id, id)) as cache:
        start = time.perf_counter()
        for array in arrays:
            cache.acquire(array).release()
        elapsed = time.perf_counter() - start
        expect(cache.stats()["misses"] == count and cache.stats()["entries"] > 0)
    del others
    return {"seconds": elapsed / count}


GROUPS = [
    Group(
        "registration",
        "The registration cache: acquire and release",
        [
            Row(
                "hit-4MiB",
                "A hit on 4 MiB",
                Entry(PLAIN, pin_cached),
                Target("ratio ≤ 0.04 (25 times faster)", lambda seconds, ratio: ratio <= 1 / 25),
                {"io_uring each time": Entry(PLAIN, pin_each_time)},
                placement=ALONE,
            ),
            Row(
                "hit-among",
                "A random hit among 100,000 one-page entries",
                Entry(PLAIN, hit_among, entries=100_000),
                at_most(2),
                {"among 100": Entry(PLAIN, hit_among, entries=100)},
                placement=ALONE,
                count=30_000,
            ),
            *(
                Row(
                    f"miss-{age}",
                    f"A miss on {age} memory, among 900 mappings and without PROCMAP_QUERY",
                    Entry(PLAIN, miss_on_old_kernel, mappings=900, arrays_first=age == "old"),
                    up_to(0.5e-3, "0.5 ms"),
                    placement=ALONE,
                    count=100,
                )
                for age in ("new", "old")
            ),
        ],
    )
]
