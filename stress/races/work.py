"""What runs under the sanitizer."""

import mmap
import random
from concurrent.futures import ThreadPoolExecutor

from drivers import Lane, Mappings

from pinwire.memory import RegistrationCache
from stress import caps

THREADS, FRAMES, USES, LEASES = 4, 300_000, 100_000, 5000


def race_rings(pool):
    for capacity, largest in ((16 << 10, 48), (320 << 10, 8192), (512 << 10, 16 << 10)):
        lane, frames = Lane(capacity), FRAMES if largest < 100 else FRAMES // 10
        writing = pool.submit(lane.write, frames, largest)
        assert lane.read(frames, largest) == 0
        writing.result()
        print(f"a ring of {capacity >> 10} KiB: {frames:,} frames")


def race_mappings(pool):
    cache = Mappings()
    assert not any(pool.map(lambda n: cache.use(n * USES, (n + 1) * USES), range(THREADS)))
    cache.close()
    assert cache.opened == 0
    print(f"the IPC cache: {THREADS * USES:,} uses")


def race_registrations(pool):
    """The monitor's thread logs each unmapping while the others read its log."""

    def use(seed):
        dice = random.Random(seed)
        for _ in range(LEASES // 5):
            with mmap.mmap(-1, mmap.PAGESIZE * dice.randint(1, 4), mmap.MAP_PRIVATE) as memory:
                for _ in range(5):
                    cache.acquire(memory).release()
                if dice.random() < 0.1:
                    cache.flush()

    with RegistrationCache(id, id, max_entries=8) as cache:
        list(pool.map(use, range(THREADS)))
        stats = cache.stats()
    assert stats["hits"] and stats["invalidations"], "the monitor is off; see `pinwire info`"
    print(
        f"the registration cache: {THREADS * LEASES:,} leases, {stats['invalidations']:,} unmapped"
    )


caps.cap(600, address_space=None)
with ThreadPoolExecutor(THREADS) as threads:
    for race in (race_rings, race_mappings, race_registrations):
        race(threads)
