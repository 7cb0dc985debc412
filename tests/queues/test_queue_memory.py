"""A queue's memory: what it keeps, lends and gives back, and what happens when it runs short."""

import errno
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from support import leaks, namespaces
from support.peers import PATIENCE, eventually, in_thread
from support.queue_users import descriptor_of, identity, resident
from support.stage import MIB, Flag, linger, pattern, same, status_bytes

import pinwire
import pinwire.multiprocessing as mp
from pinwire._queue.memory import heap


def is_lent(array):
    return type(array.base).__name__ == "BlockLease"


def test_an_empty_queue_is_small_and_steady_traffic_reuses_its_memory():
    items = mp.Queue()
    for number in range(10_000):
        items.put({"number": number, "array": np.zeros(64, "f4")})
        items.get()
    assert resident(items) < MIB // 8
    for _ in range(100):
        items.put(np.ones(MIB, "u1"))
        assert is_lent(items.get())
    assert resident(items) < 2 * MIB


@pytest.mark.parametrize("size", [3000, MIB, 50 * MIB])
def test_a_drained_queue_gives_its_memory_back(size):
    items, array, count = mp.Queue(), pattern(size), 120 * MIB // size
    for _ in range(count):
        items.put(array)
    assert resident(items) >= count * size
    assert all(items.get()[-1] == array[-1] for _ in range(count))
    assert resident(items) < 64 * MIB
    items.put(array)
    assert same(items.get(), array)


def test_a_burst_of_one_size_leaves_room_for_the_next():
    items = mp.Queue()
    for size, count in (10_000, 6000), (8 * MIB, 1):
        array = pattern(size)
        for _ in range(count):
            items.put(array)
        for _ in range(count):
            items.get()
    assert 8 * MIB < resident(items) < 10 * MIB


def test_a_queue_that_several_consumers_drain_gives_its_memory_back(wire):
    def consume(count):
        for _ in range(count):
            items.get_nowait()

    items, array = mp.Queue(), pattern(MIB)
    for _ in range(100):
        items.put(array)
    for count in [10] * 9 + [9, 1]:
        wire.fork(consume, count).finish()
    assert resident(items) < 64 * MIB


def test_a_consumer_may_keep_every_array_at_no_cost_in_descriptors():
    items, kept = mp.Queue(1), []
    before = leaks.descriptors()
    for number in range(400):
        items.put_nowait(np.full(20_000, number))
        kept.append(items.get())
    assert leaks.descriptors() == before
    assert is_lent(kept[0]) and not is_lent(kept[-1])
    assert all((array == number).all() for number, array in enumerate(kept))


def test_a_small_array_does_not_keep_a_large_one():
    items = mp.Queue()
    items.put([pattern(100_000), pattern(8 * MIB)])
    label, image = items.get()
    assert is_lent(image) and not is_lent(label)


def test_an_array_outlives_its_queue_and_keeps_only_itself():
    before, items = leaks.descriptors(), mp.Queue()
    for number in range(8):
        items.put(pattern(MIB, number))
    kept = [items.get() for _ in range(8)][3]
    assert resident(items) > 8 * MIB
    with open(f"/proc/self/fd/{descriptor_of(items)}") as file:
        items.close()
        assert os.fstat(file.fileno()).st_blocks * 512 < 2 * MIB
    assert leaks.descriptors() == before
    kept[0] = 0
    assert same(kept[1:], pattern(MIB, 3)[1:])


def test_a_lent_array_is_private_after_a_fork(wire):
    def child_of_consumer():
        changed.wait()
        assert same(array, pattern(MIB))
        array[:] = 1
        written.set()
        reused.wait()
        assert (array == 1).all() and same(untouched, pattern(MIB, 1))

    items, changed, written, reused = mp.Queue(), Flag(), Flag(), Flag()
    items.put(pattern(MIB))
    items.put(pattern(MIB, 1))
    array, untouched = items.get(), items.get()
    assert is_lent(array)
    child = wire.fork(child_of_consumer)
    array[:1000] = 0
    changed.set()
    written.wait()
    assert same(array[1000:], pattern(MIB)[1000:])
    array = untouched = None
    for number in range(5):
        items.put(pattern(MIB, 2 + number))
    assert all(same(items.get(), pattern(MIB, 2 + number)) for number in range(5))
    reused.set()
    child.finish()


def test_blocks_that_forks_saw_are_used_again(wire):
    items = mp.Queue()
    for number in range(12):
        items.put(pattern(MIB, number))
        array = items.get()
        child = wire.fork(linger)
        assert same(array, pattern(MIB, number))
        del array
        child.kill()
    assert resident(items) < 5 * MIB


def test_the_blocks_of_killed_consumers_are_used_again(wire):
    def consume():
        _kept = items.get()
        os.kill(os.getpid(), signal.SIGKILL)

    items = mp.Queue()
    for _ in range(12):
        items.put(pattern(MIB))
        wire.fork(consume).finish(-signal.SIGKILL)
    assert resident(items) < 3 * MIB


def test_a_waiting_consumer_frees_what_a_killed_one_held(wire):
    def consume():
        _kept = items.get()
        os.kill(os.getpid(), signal.SIGKILL)

    items = mp.Queue()
    items.put(np.ones(70 * MIB, "u1"))
    wire.fork(consume).finish(-signal.SIGKILL)
    waiting = in_thread(items.get)
    assert eventually(lambda: resident(items) < MIB)
    items.put(1)
    assert waiting.result(PATIENCE) == 1


def test_an_item_larger_than_memory_is_a_memory_error_with_the_sizes():
    items = mp.Queue()
    with pytest.raises(MemoryError, match=r"\b10995116\d{5} bytes .* queue: \d+ are left"):
        items.put(np.broadcast_to(np.uint8(1), 2**40))
    with pytest.raises(MemoryError, match=f"{2**62} bytes"):
        items.put(np.broadcast_to(np.uint8(1), 2**62))
    items.put("lives on")
    assert items.get() == "lives on" and resident(items) < MIB


def test_memory_that_runs_short_midway_is_given_back(monkeypatch):
    def headroom():
        return 120 * MIB - 2 * resident(items), "in this test"

    items = mp.Queue()
    monkeypatch.setattr("pinwire._memory.host.allocation.headroom", headroom)
    monkeypatch.setattr(heap, "headroom", headroom)
    with pytest.raises(MemoryError, match="are left in this test"):
        items.put(np.broadcast_to(np.uint8(1), 100 * MIB))
    assert items.empty() and resident(items) < MIB


@pytest.mark.unsanitized("it caps its address space")
def test_real_limits_are_errors_that_name_them(wire):
    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        items, large = mp.Queue(), np.broadcast_to(np.uint8(1), 500 * MIB)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 * MIB, -1))
        with pytest.raises(OSError, match="RLIMIT_FSIZE"):
            items.put(large)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + 100 * MIB, -1))
        with pytest.raises(MemoryError, match=r"\d+ bytes of a queue: no address space"):
            items.put(large)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        for make in mp.Queue, mp.Pipe:
            with pytest.raises(OSError, match="ulimit -n") as caught:
                make()
            assert caught.value.errno == errno.EMFILE
        items.put(pattern(MIB))
        assert same(items.get(), pattern(MIB))

    wire.fork(run).finish()


def test_nothing_depends_on_dev_shm(wire):
    def run():
        namespaces.private_dev_shm(4096)
        Path("/dev/shm/full").write_bytes(bytes(4096))
        items, (near, far), array = mp.JoinableQueue(), mp.Pipe(), pattern(MIB)
        items.put(array)
        near.send(items.get())
        with mp.Pool(1) as pool, mp.ProcessPoolExecutor(1) as executor:
            result = executor.submit(identity, pool.apply(identity, [far.recv()])).result()
        assert same(result, array)

    wire.fork(run).finish()


def test_a_queue_works_without_proc(wire):
    def run():
        namespaces.unshare(namespaces.MOUNT)
        assert namespaces._libc.mount(b"tmpfs", b"/proc", b"tmpfs", 0, None) == 0
        items, shared = mp.Queue(), pinwire.empty(MIB, "u1")
        shared[:] = pattern(MIB)
        items.put(shared, copy=False)
        array = items.get()
        child = mp.Process(target=array.fill, args=[0])
        child.start()
        child.join()
        assert same(array, pattern(MIB))

    wire.fork(run).finish()
