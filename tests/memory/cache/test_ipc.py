"""The cache of a peer's mapped allocations, driven with an opener that only keeps books."""

import errno
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from ipc_driver import Driver

ALREADY_MAPPED = -1


class Key(NamedTuple):
    device: int = 0
    base: int = 1000
    length: int = 100
    generation: int = 1
    handle: bytes = b"h" * 64

    def overlaps(self, other):
        device, base, length, *_ = other
        return device == self.device and self.base - length < base < self.base + self.length


class Opener:
    """Refuses overlapping mappings if `exclusive`, as a GPU driver does."""

    def __init__(self):
        self.mapped, self.closed, self.failures = {}, [], []
        self.exclusive = False
        self.addresses = itertools.count(1)

    def open(self, key):
        if self.failures:
            return self.failures.pop(0), 0
        if self.exclusive and any(map(Key(*key).overlaps, self.mapped.values())):
            return ALREADY_MAPPED, 0
        address = next(self.addresses)
        self.mapped[address] = key
        return 0, address

    def close(self, key, address):
        assert self.mapped.pop(address) == key
        self.closed.append(key)


@pytest.fixture
def opener():
    opener = Opener()
    yield opener
    assert not opener.mapped


@pytest.fixture
def cache(opener):
    cache = Driver(opener, 4, 1000)
    yield cache
    cache.close()


def use(cache, key):
    held = cache.acquire(tuple(key))
    held.release()
    return held.address


def counters(cache):
    return {name: count for name, count in cache.stats().items() if count}


def test_an_allocation_is_opened_once(cache):
    assert use(cache, Key()) == use(cache, Key())
    assert counters(cache) == {"hits": 1, "misses": 1, "entries": 1, "bytes": 100}


@pytest.mark.parametrize(
    "change",
    [
        {"length": 99},
        {"length": 101},
        {"generation": 2},
        {"handle": b"h" * 63},
        {"handle": b"h" * 63 + b"x"},
    ],
)
def test_a_stale_mapping_is_closed_before_its_successor_opens(cache, opener, change):
    opener.exclusive = True
    use(cache, Key())
    assert opener.mapped == {1: Key()}
    use(cache, Key(**change))
    assert opener.mapped == {2: Key(**change)}
    assert (cache.stats()["invalidations"], cache.stats()["retries"]) == (1, 0)


def test_devices_and_bases_are_told_apart(cache):
    keys = [Key(), Key(device=1), Key(device=-1), Key(base=1010, length=10)]
    assert [use(cache, key) for key in keys * 2] == [1, 2, 3, 4] * 2


def test_the_oldest_idle_mapping_goes_first(cache, opener):
    held = cache.acquire(tuple(Key(base=0)))
    for base in (100, 200, 300, 100, 400):
        use(cache, Key(base=base))
    assert opener.closed == [Key(base=200)]
    use(cache, Key(base=5000, length=850))
    assert sorted(key[1] for key in opener.mapped.values()) == [0, 5000]
    assert cache.stats()["evictions"] == 4
    held.release()


@pytest.mark.parametrize(
    "end",
    [
        lambda cache: cache.forget(0, 1000, 1),
        lambda cache: use(cache, Key(generation=2)),
        Driver.close,
    ],
)
def test_a_held_mapping_closes_at_its_last_release(cache, opener, end):
    first, second = cache.acquire(tuple(Key())), cache.acquire(tuple(Key()))
    end(cache)
    first.release()
    assert opener.closed == []
    second.release()
    assert opener.closed == [Key()]


def test_forget_takes_only_the_named_allocation(cache, opener):
    use(cache, Key())
    for other in [(1, 1000, 1), (0, 1001, 1), (0, 1000, 0), (0, 2**64 - 1, 1)]:
        cache.forget(*other)
    assert opener.closed == []
    cache.forget(0, 1000, 1)
    assert opener.closed == [Key()]


def test_already_mapped_closes_the_idle_mappings_of_the_same_block(cache, opener):
    opener.exclusive, next_block = True, Key(base=2 << 20)
    for key in (Key(base=900), Key(base=1000), Key(base=1100), next_block, Key(device=1)):
        use(cache, key)
    use(cache, Key(base=1050))
    assert opener.closed == [Key(base=900), Key(base=1000), Key(base=1100)]
    assert cache.stats()["retries"] == 1


def test_already_mapped_by_a_holder_is_an_error(cache, opener):
    opener.exclusive = True
    held = cache.acquire(tuple(Key()))
    with pytest.raises(FileExistsError):
        use(cache, Key(base=1050))
    assert opener.closed == []
    held.release()
    use(cache, Key(base=1050))


def test_a_shortage_closes_every_idle_mapping(cache, opener):
    use(cache, Key(device=1))
    opener.failures = [errno.ENOMEM]
    use(cache, Key())
    assert opener.closed == [Key(device=1)]


@pytest.mark.parametrize("failures", [[errno.EPERM], [errno.ENOMEM, errno.ENOMEM]])
def test_a_failed_open_leaves_nothing_to_close(cache, opener, failures):
    opener.failures = list(failures)
    with pytest.raises(OSError, match=os.strerror(failures[0])):
        use(cache, Key())
    assert (opener.failures, opener.closed, cache.stats()["entries"]) == ([], [], 0)


@pytest.mark.parametrize("key", [Key(length=0), Key(base=2**64 - 50), Key(handle=b"h" * 65)])
def test_a_malformed_key_is_refused(cache, key):
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        use(cache, key)


def test_threads_always_get_the_mapping_that_they_ask_for(cache, opener):
    def work(seed):
        dice = random.Random(seed)
        for _ in range(1000):
            key = Key(base=50 * dice.randrange(8), generation=dice.randrange(2))
            held = cache.acquire(tuple(key))
            cache.forget(0, 50 * dice.randrange(8), 0)
            assert opener.mapped[held.address] == key
            held.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert cache.stats()["hits"] + cache.stats()["misses"] == 4000


def test_a_forked_child_closes_none_of_the_parents_mappings(cache, opener):
    held = cache.acquire(tuple(Key()))
    if (pid := os.fork()) == 0:
        held.release()
        cache.close()
        os._exit(len(opener.closed))
    assert os.waitpid(pid, 0)[1] == 0
    held.release()
