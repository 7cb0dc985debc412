"""Leases, callbacks that misbehave, the garbage collector, threads and fork."""

import gc
import logging
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.books import Books
from support.pages import PAGE

from pinwire import ClosedError
from pinwire._memory.rcache.cache import Lease, RegistrationCache, Span


def pages(first, count=1):
    return Span(first * PAGE, count * PAGE)


@pytest.fixture
def books():
    return Books()


@pytest.fixture
def make(books):
    """Makes a cache, and checks in the end that each of its handles was deregistered once."""
    caches = []

    def make(register=books.register, deregister=books.deregister, **options):
        caches.append(RegistrationCache(register, deregister, monitor="none", **options))
        return caches[-1]

    yield make
    for cache in caches:
        cache.close()
    assert books.balanced()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"page_size": 3000}, ValueError, "page_size must be a power of two.*3000"),
        ({"page_size": 0}, ValueError, "power of two"),
        ({"page_size": 2**64}, ValueError, "power of two"),
        ({"page_size": -4096}, ValueError, "page_size must not be negative"),
        ({"max_entries": -1}, ValueError, "max_entries must not be negative"),
        ({"max_bytes": 1.5}, TypeError, "max_bytes must be an integer"),
        ({"monitor": "hooks"}, ValueError, "'auto' or 'none', not 'hooks'"),
        ({"monitor": None}, ValueError, "'auto' or 'none', not None"),
        ({"register": 1}, TypeError, "register must be callable"),
        ({"deregister": None}, TypeError, "deregister must be callable"),
    ],
)
def test_a_bad_argument_is_refused(options, error, text):
    with pytest.raises(error, match=text):
        RegistrationCache(**{"register": id, "deregister": id} | options)


def test_lookup_and_insert_need_no_register_and_take_any_handle():
    ended = []
    with RegistrationCache(None, ended.append) as cache:
        with pytest.raises(TypeError, match="needs a register function"):
            cache.acquire(pages(1))
        with cache.insert(pages(1, 2), None), cache.lookup(pages(2)) as lease:
            assert (lease.handle, lease.address, lease.length) == (None, PAGE, 2 * PAGE)
    assert ended == [None]


def test_a_second_release_is_an_error_and_takes_nobody_elses_hold(make, books):
    cache = make(max_entries=0)
    with cache.acquire(pages(1)), cache.acquire(pages(1)) as lease:
        assert lease.release() is False
        with pytest.raises(ValueError, match="already been released"):
            lease.release()
        assert books.ended == []
    assert books.ended == [1]


def test_only_a_cache_makes_leases():
    with pytest.raises(TypeError, match="comes from a RegistrationCache"):
        Lease()


def test_a_closed_cache_refuses_new_leases(make):
    cache = make()
    cache.close()
    for use in (cache.acquire, cache.lookup, lambda key: cache.insert(key, 1)):
        with pytest.raises(ClosedError, match="cache is closed"):
            use(pages(1))


def test_a_lease_keeps_its_array_until_it_is_deregistered():
    array, alive = np.ones(10), []
    watcher = weakref.ref(array)
    cache = RegistrationCache(id, lambda _: alive.append(watcher() is not None), max_entries=0)
    lease = cache.acquire(array)
    del array
    lease.release()
    assert (alive, watcher()) == ([True], None)


def test_a_dropped_lease_is_released_and_a_dropped_cache_closed(books):
    cache = RegistrationCache(books.register, books.deregister, monitor="none")
    cache.acquire(pages(1))
    lease = cache.acquire(pages(2))
    assert [entry.holders for entry in cache.entries()] == [0, 1]
    del cache
    assert books.ended == []
    del lease
    assert books.ended == [1, 2]


def test_a_cycle_through_a_handle_is_collected():
    ended, cycle = [], []
    cache = RegistrationCache(None, lambda handle: ended.append(len(handle)), monitor="none")
    cycle += [cache, cache.insert(pages(1), cycle)]
    del cache, cycle
    gc.collect()
    assert ended == [2]


def test_the_collector_starts_no_callback_inside_another(make, books):
    def register(key):
        leases.clear()
        assert books.ended == []
        return books.register(key)

    leases = []
    cache = make(register, max_entries=0)
    leases.append(cache.acquire(pages(1)))
    with cache.acquire(pages(2)):
        assert books.ended == [1]


def test_finalisers_may_use_the_cache_at_any_allocation(make, books, cleanup):
    class Garbage:
        def __init__(self, lease):
            self.cycle, self.lease = self, lease

        def __del__(self):
            cache.invalidate(pages(dice.randrange(20), 2))
            cache.acquire(pages(dice.randrange(20), 2)).release()

    dice, cache = random.Random(1), make(max_entries=5)
    cleanup.callback(gc.set_threshold, *gc.get_threshold())
    for _ in range(2000):
        gc.set_threshold(dice.randrange(1, 12), 3, 10**6)
        with cache.acquire(pages(dice.randrange(20), 3)) as lease:
            Garbage(cache.acquire(pages(dice.randrange(20))))
            cache.entries()
            assert lease.handle in books.live
    gc.collect()


def test_an_interrupt_in_register_is_not_retried(make, books):
    def register(key):
        if key == pages(2):
            raise KeyboardInterrupt
        return books.register(key)

    cache = make(register)
    cache.acquire(pages(1)).release()
    with pytest.raises(KeyboardInterrupt):
        cache.acquire(pages(2))
    assert cache.entries() == [(PAGE, PAGE, 1, 0)]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "end",
    [RegistrationCache.flush, RegistrationCache.close, lambda cache: cache.invalidate(pages(0, 9))],
)
def test_a_failing_deregister_is_raised_after_the_others_have_run(make, books, end, failure):
    def deregister(handle):
        books.deregister(handle)
        raise failure("stuck")

    cache = make(deregister=deregister)
    for page in (1, 2, 3):
        cache.acquire(pages(page)).release()
    with pytest.raises(failure, match="stuck"):
        end(cache)
    assert (books.ended, cache.entries()) == ([1, 2, 3], [])


def test_a_failing_eviction_does_not_fail_the_acquire(make, books, caplog):
    def deregister(handle):
        books.deregister(handle)
        if handle == 1:
            raise OSError("stuck")

    cache = make(deregister=deregister, max_entries=1)
    cache.acquire(pages(1)).release()
    with cache.acquire(pages(2)) as lease:
        assert lease.handle == 2
    assert caplog.messages == ["deregistering 1 failed: OSError('stuck')"]


def test_callbacks_may_use_the_cache(make, books):
    def register(key):
        if key.address < 4 * PAGE:
            cache.acquire(Span(key.address + PAGE, 1)).release()
        return books.register(key)

    def deregister(handle):
        cache.flush()
        books.deregister(handle)

    cache = make(register, deregister)
    cache.acquire(pages(1)).release()
    assert [entry.handle for entry in cache.entries()] == [4, 3, 2, 1]
    cache.invalidate(pages(2))
    assert books.live == {}


@pytest.mark.parametrize("end", [RegistrationCache.close, lambda cache: cache.invalidate(pages(1))])
def test_what_is_dropped_while_being_registered_is_not_kept(make, books, end):
    def register(key):
        end(cache)
        return books.register(key)

    cache = make(register)
    with cache.acquire(pages(1)):
        assert (cache.entries(), books.ended) == ([], [])
    assert books.ended == [1]


def test_two_threads_that_miss_together_leave_one_entry(make, books):
    def register(key):
        both.wait()
        return books.register(key)

    both, cache = threading.Barrier(2, timeout=30), make(register)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: cache.acquire(key).release(), [pages(1)] * 2))
    assert len(books.live) == len(cache.entries()) == 1


def test_no_thread_loses_a_registration_that_it_holds(make, books, cleanup):
    def work(seed):
        dice = random.Random(seed)
        for _ in range(3000):
            key = pages(dice.randrange(30), dice.randrange(1, 4))
            with cache.acquire(key) as lease:
                cache.invalidate(pages(dice.randrange(30)))
                held = books.live[lease.handle]
                assert held.address <= key.address <= held.address + held.length - key.length

    cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)
    cache = make(max_entries=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_forked_child_starts_empty_and_leaves_the_parents_handles(make, books, wire):
    def child():
        assert cache.entries() == []
        held.release()
        with cache.acquire(pages(1)) as lease:
            assert lease.handle == 3
        cache.close()
        assert books.ended == [3]

    cache = make()
    cache.acquire(pages(1)).release()
    with cache.acquire(pages(2)) as held:
        wire.fork(child).finish()


def test_events_are_logged_at_debug_level(make, caplog):
    caplog.set_level(logging.DEBUG, "pinwire")
    cache = make(page_size=16)
    cache.acquire(Span(16, 16)).release()
    cache.acquire(Span(16, 32)).release()
    cache.invalidate(Span(16, 1))
    assert {record.levelname for record in caplog.records} == {"DEBUG"}
    assert caplog.messages == [
        "cache: registered 16 bytes at 0x10",
        "cache: merged 16 bytes at 0x10",
        "cache: registered 32 bytes at 0x10",
        "cache: invalidated 32 bytes at 0x10",
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_a_large_cache_finds_every_entry(step):
    """In order of address, which would take a tree with no balance 10**10 steps."""
    cache = RegistrationCache(lambda key: key.address, id, max_entries=None, monitor="none")
    numbers = range(0, 300_000, 3)[::step]
    for number in numbers:
        cache.acquire(pages(number, 2)).release()
    assert all(cache.lookup(pages(number + 1)).handle == number * PAGE for number in numbers)
    assert all(cache.lookup(pages(number + 1, 2)) is None for number in numbers)
    cache.invalidate(pages(3, 299_994))
    assert [entry.address // PAGE for entry in cache.entries()] == [0, 299_997]
