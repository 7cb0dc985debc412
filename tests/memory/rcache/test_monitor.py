"""Staleness against real pins: a transfer through a stale registration sees the old pages."""

import errno
import fcntl
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import leaks, pages, seccomp
from support.books import Books
from support.pages import FIXED, MOVE_TO, PAGE, PRIVATE, SHARED, call, fill, map_pages, unmap
from support.peers import fork_in_c
from support.uring import Ring

from pinwire._linux import maps
from pinwire._memory.rcache import monitor
from pinwire._memory.rcache.cache import DmaBuf, RegistrationCache, Span

SIZE = 16 * PAGE


class Device:
    """Reads memory through a cache of io_uring's pins."""

    def __init__(self, cleanup, **options):
        self.ring = cleanup.enter_context(Ring())
        self.cache = RegistrationCache(self.ring.register, self.ring.deregister, **options)
        cleanup.enter_context(self.cache)

    def read(self, address, length=SIZE):
        """The different byte values that it sees."""
        with self.cache.acquire(Span(address, length)) as lease:
            return set(self.ring.read(lease.handle, address, length))


@pytest.fixture
def device(cleanup):
    return Device(cleanup)


@pytest.fixture
def mapped(cleanup):
    def mapped(length=SIZE, flags=PRIVATE, fd=-1):
        address = map_pages(length, flags, fd=fd)
        cleanup.callback(unmap, address, length)
        return address

    return mapped


@pytest.fixture
def books():
    return Books()


@pytest.fixture
def cache(books):
    with RegistrationCache(books.register, books.deregister, max_entries=None) as cache:
        yield cache


def map_again(address, length=SIZE):
    map_pages(length, PRIVATE | pages.FIXED_IF_FREE, address)


def unmap_and_map(address, length=SIZE):
    unmap(address, length)
    map_again(address, length)


def move_away(address, flags=MOVE_TO):
    unmap(call("mremap", address, SIZE, SIZE, flags, map_pages(SIZE)), SIZE)


CHANGES = {
    "munmap": unmap_and_map,
    "munmap of one page": lambda at: unmap_and_map(at + 5 * PAGE, PAGE),
    "mmap over it": lambda at: map_pages(SIZE, PRIVATE | FIXED, at),
    "mmap over its last page": lambda at: map_pages(PAGE, SHARED | FIXED, at + SIZE - PAGE),
    "mremap away": lambda at: (move_away(at), map_again(at)),
    "mremap of the pages alone": lambda at: move_away(at, MOVE_TO | pages.KEEP_SOURCE),
    "mremap over it": lambda at: call("mremap", map_pages(SIZE), SIZE, SIZE, MOVE_TO, at),
    "mremap to shrink": lambda at: (
        call("mremap", at, SIZE, SIZE - PAGE, 0),
        map_again(at + SIZE - PAGE, PAGE),
    ),
    "MADV_DONTNEED": lambda at: call("madvise", at + PAGE, PAGE, mmap.MADV_DONTNEED),
    "MADV_REMOVE": lambda at: call("madvise", at, PAGE, mmap.MADV_REMOVE),
}
ONLY_SHARED = {"MADV_REMOVE"}
ONLY_PRIVATE = {"MADV_DONTNEED", "mremap of the pages alone"}  # shared pages come back


@pytest.mark.parametrize("mode", ["auto", "none"])
@pytest.mark.parametrize(
    ("change", "flags"),
    [(name, PRIVATE) for name in CHANGES if name not in ONLY_SHARED]
    + [(name, SHARED) for name in CHANGES if name not in ONLY_PRIVATE],
)
def test_a_transfer_sees_new_pages_only_with_the_monitor(cleanup, mapped, change, flags, mode):
    device, address = Device(cleanup, monitor=mode), mapped(flags=flags)
    fill(address, SIZE, 1)
    assert device.read(address) == device.read(address) == {1}
    assert device.cache.stats()["hits"] == 1
    CHANGES[change](address)
    fill(address, SIZE, 2)
    assert (device.read(address) == {2}) is (mode == "auto")


@pytest.mark.parametrize("mode", ["auto", "none"])
@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_a_file_that_loses_its_pages_is_not_kept(cleanup, mapped, flags, mode):
    file = cleanup.enter_context(open(os.memfd_create("test"), "rb"))  # noqa: SIM115
    os.truncate(file.fileno(), SIZE)
    device, address = Device(cleanup, monitor=mode), mapped(flags=flags, fd=file.fileno())
    fill(address, SIZE, 1)
    assert device.read(address) == {1}
    os.truncate(file.fileno(), 0)
    os.truncate(file.fileno(), SIZE)
    fill(address, SIZE, 2)
    assert device.read(address) == ({2} if mode == "auto" else {1})


@pytest.mark.parametrize("fork", [os.fork, fork_in_c], ids=["python", "c"])
def test_memory_shared_with_a_child_is_not_kept(wire, cleanup, mapped, fork):
    def parent():
        device = Device(cleanup)
        device.read(mapped())  # starts the monitor
        address, (wake, waker) = mapped(flags=SHARED), os.pipe()
        if (pid := fork()) == 0:
            try:
                os.close(waker)
                os.read(wake, 1)
                call("madvise", address, SIZE, mmap.MADV_REMOVE)
            finally:
                os._exit(0)
        fill(address, SIZE, 1)
        before = device.read(address)
        os.close(waker)
        os.waitpid(pid, 0)
        assert (before, device.read(address)) == ({1}, {0})

    wire.fork(parent).finish()


def test_a_held_entry_outlives_its_memory_but_is_not_hit(device, mapped):
    address = mapped()
    fill(address, SIZE, 1)
    with device.cache.acquire(Span(address, SIZE)) as old:
        unmap_and_map(address)
        assert device.read(address) == {0}
        assert set(device.ring.read(old.handle, address, SIZE)) == {1}
    assert len(device.ring.pinned) == 1


def test_a_change_leaves_the_neighbours(cache, books, mapped):
    address = mapped()
    for page in range(3):
        cache.acquire(Span(address + page * PAGE, PAGE)).release()
    unmap_and_map(address + PAGE, PAGE)
    assert [entry.handle for entry in cache.entries()] == [1, 3]
    assert (books.ended, cache.stats()["invalidations"]) == ([2], 1)


def test_a_change_during_register_is_noticed(books, mapped):
    def register(key):
        unmap_and_map(key.address)
        return books.register(key)

    cache = RegistrationCache(register, books.deregister)
    cache.acquire(Span(mapped(), SIZE)).release()
    assert books.ended == [1]


def test_a_change_is_not_lost_among_more_than_the_log_holds(cache, books, mapped):
    address = mapped()
    cache.acquire(Span(address, PAGE)).release()
    call("madvise", address, PAGE, mmap.MADV_DONTNEED)
    for _ in range(17_000):
        call("madvise", address + PAGE, PAGE, mmap.MADV_DONTNEED)
    assert (cache.entries(), books.ended) == ([], [1])


def test_watching_changes_nothing_for_the_program(cache):
    with mmap.mmap(-1, 2000 * PAGE, flags=mmap.MAP_PRIVATE) as memory:
        address = pages.address_of(memory)
        for page in range(0, 2000, 2):
            cache.acquire(Span(address + page * PAGE, PAGE)).release()
        assert cache.stats()["entries"] == 1000
        assert len(maps.covering(address, address + len(memory))) == 1
        with open("/dev/zero", "rb", buffering=0) as file:
            assert file.readinto(memory) == len(memory)  # the kernel touches these pages first
        memory.resize(4000 * PAGE)
    assert cache.stats()["entries"] == 0


@pytest.mark.parametrize("key", [Span(PAGE, 2 * PAGE), DmaBuf(3, 0, 10, PAGE)])
def test_what_cannot_be_watched_is_shared_only_while_held(cache, books, key):
    with cache.acquire(key), cache.acquire(key):
        assert len(books.asked) == 1
    assert books.ended == [1]


@pytest.mark.parametrize("second", [Span(PAGE, PAGE), Span(2 * PAGE, 2 * PAGE)])
def test_unwatched_memory_is_not_hit_once_its_holder_is_free_to_unmap_it(cache, second):
    with cache.acquire(Span(PAGE, 2 * PAGE)) as first, cache.acquire(second):
        first.release()
        assert cache.lookup(Span(PAGE, 2 * PAGE)) is None


def test_a_range_with_a_hole_is_not_kept(cache, books, mapped):
    address = mapped()
    unmap(address + PAGE, PAGE)
    cache.acquire(Span(address, SIZE)).release()
    map_again(address + PAGE, PAGE)
    assert books.ended == [1]


def test_older_kernels_give_the_same_mappings(monkeypatch, mapped):
    def refuse(*_):
        raise OSError(errno.ENOTTY, "no such request")

    address = mapped()
    map_pages(PAGE, SHARED | FIXED, address + PAGE)
    call("mprotect", address + 3 * PAGE, PAGE, mmap.PROT_READ)
    ranges = [(address + PAGE, address + 3 * PAGE + 1), (PAGE, 2 * PAGE), (id(None), id(None) + 1)]
    expected = [maps.covering(*each) for each in ranges]
    monkeypatch.setattr(fcntl, "ioctl", refuse)
    assert [maps.covering(*each) for each in ranges] == expected
    assert [region.shared_anonymous for region in expected[0]] == [True, False, False]


def test_older_kernels_find_each_of_many_mappings(monkeypatch, mapped):
    """The list of mappings comes in pieces, and a range may lie across any of their edges."""
    addresses = [mapped() for _ in range(150)]
    for address in addresses:
        call("mprotect", address + PAGE, PAGE, mmap.PROT_READ)
    monkeypatch.setattr(maps, "_PROCMAP_QUERY", 0xC06866FF)  # no kernel has this request
    for address in addresses:
        found = maps.covering(address, address + 3 * PAGE)
        assert [region.start for region in found[1:]] == [address + PAGE, address + 2 * PAGE]


def test_a_watched_mapping_is_looked_up_again_only_after_it_changes(cache, monkeypatch, mapped):
    address, lookups, covering = mapped(), [], maps.covering
    cache.acquire(Span(address, PAGE)).release()
    monkeypatch.setattr(maps, "covering", lambda *span: lookups.append(span) or covering(*span))
    cache.acquire(Span(address + 2 * PAGE, PAGE)).release()
    assert not lookups and cache.stats()["entries"] == 2
    map_pages(PAGE, PRIVATE | FIXED, address + 2 * PAGE)
    cache.acquire(Span(address + 2 * PAGE, PAGE)).release()
    map_pages(PAGE, PRIVATE | FIXED, address + 2 * PAGE)
    assert lookups and cache.stats()["entries"] == 1


def test_an_address_that_is_reused_before_its_event_is_read(device, mapped):
    """One thread unmaps, and another takes the address the moment that it is free."""
    address = mapped()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # so that its stack is mapped by now
        for number in range(300):
            fill(address, SIZE, number % 256)
            assert device.read(address) == {number % 256}
            unmapping = pool.submit(unmap, address, SIZE)
            while True:
                try:
                    map_again(address)
                    break
                except FileExistsError:
                    assert not (unmapping.done() and unmapping.exception())
                    os.sched_yield()
            assert device.cache.lookup(Span(address, SIZE)) is None
            unmapping.result()


def test_threads_that_remap_while_others_acquire(device, mapped):
    def work(address):
        for number in range(250):
            map_pages(SIZE, PRIVATE | FIXED, address)
            fill(address, SIZE, number)
            assert device.read(address) == device.read(address + PAGE, PAGE) == {number}

    base = mapped(4 * SIZE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(base, base + 4 * SIZE, SIZE)))
    assert device.cache.stats()["hits"] > 500


def test_a_fork_drops_the_parents_entries_and_the_child_watches_its_own(
    cache, books, mapped, wire, cleanup
):
    def child():
        assert "anon_inode:[userfaultfd]" not in leaks.descriptors()
        device = Device(cleanup)
        assert device.read(address) == device.read(address) == {1}
        unmap_and_map(address)
        assert device.read(address) == {0}
        assert device.cache.stats()["hits"] == 1

    address = mapped()
    fill(address, SIZE, 1)
    cache.acquire(Span(address, SIZE)).release()
    wire.fork(child).finish()
    assert (cache.entries(), books.ended) == ([], [1])


@pytest.mark.parametrize(("code", "advice"), [(errno.EPERM, "seccomp"), (errno.ENOSYS, "CONFIG_")])
def test_without_userfaultfd_transfers_are_right_and_nothing_is_kept(
    wire, cleanup, mapped, caplog, code, advice
):
    def child():
        assert monitor.obstacle() is None
        seccomp.deny(code, "userfaultfd")
        assert os.strerror(code) in monitor.obstacle()
        assert advice in monitor.obstacle()
        device, address = Device(cleanup), mapped()
        for number in range(3):
            unmap_and_map(address)
            fill(address, SIZE, number)
            assert (device.read(address), device.ring.pinned) == ({number}, {})
        assert [monitor.obstacle() in message for message in caplog.messages] == [True]
        assert "pinwire-monitor" not in leaks.native_threads()

    wire.fork(child).finish()


def test_nothing_is_hit_once_the_descriptor_is_closed_by_others(cache, mapped, wire):
    def child():
        key = Span(mapped(), SIZE)
        cache.acquire(key).release()
        for link in Path("/proc/self/fd").iterdir():
            if "userfaultfd" in os.path.realpath(link):
                os.close(int(link.name))
        assert cache.lookup(key) is None

    wire.fork(child).finish()


def test_the_thread_starts_on_first_need_and_does_not_hold_up_the_exit():
    program = """if True:
        import mmap
        from support.leaks import native_threads
        from pinwire._memory.rcache import cache, monitor
        kept, memory = cache.RegistrationCache(id, id), mmap.mmap(-1, 1)
        assert monitor.obstacle() is None and not native_threads()
        lease = kept.acquire(memory), kept.acquire(bytearray(1))
        assert native_threads() == {"pinwire-monitor": 1}
    """
    tests = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=tests, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


# Pins count against the lockable memory of any user but root, in whole huge pages.
LARGE = 8 << 20 if os.geteuid() == 0 else 2 << 20


def fresh_mappings():
    while True:
        with mmap.mmap(-1, LARGE, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)  # only for speed
            yield memory


def fresh_arrays():
    while True:
        yield np.empty(33 << 20, np.uint8)[:LARGE]  # too large for malloc to keep


def growing_bytearray():
    while True:
        memory = bytearray(64 << 10)
        for _ in range(20):
            memory += bytes(len(memory) // 4)
            yield memory


def resized_mapping():
    with mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE) as memory:
        while True:
            memory.resize(PAGE)
            memory.resize(SIZE)
            yield memory


def discarded_pages():
    with mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE) as memory:
        while True:
            memory.madvise(mmap.MADV_DONTNEED)
            yield memory


@pytest.mark.parametrize(
    "source", [fresh_mappings, fresh_arrays, growing_bytearray, resized_mapping, discarded_pages]
)
def test_each_round_delivers_its_own_number(device, source):
    buffers, addresses = source(), set()
    for number in range(1000):
        words = np.frombuffer(next(buffers), np.uint8)
        start, size = words.ctypes.data, words.nbytes
        places = (0, size // 2, size - 2)
        for place in places:
            words[place : place + 2] = divmod(number, 256)
        with device.cache.acquire(words) as lease:
            seen = [tuple(device.ring.read(lease.handle, start + place, 2)) for place in places]
        del words
        assert seen == [divmod(number, 256)] * 3
        assert device.ring.pinned, "the cache is meant to be on"
        addresses.add(start)
    buffers.close()
    assert len(addresses) < 500, "addresses are meant to repeat"
