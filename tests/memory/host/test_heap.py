"""`empty` and `Pool` in one process: arguments, reuse, shortages and giving memory back."""

import os
import pickle
import random
import resource
import signal
import time

import numpy as np
import pytest
from support import arenas
from support.arenas import filled
from support.peers import PATIENCE, eventually, in_thread
from support.stage import MIB, Flag, is_asleep, status_bytes

import pinwire
from pinwire._linux import cgroups, free_memory
from pinwire._memory.host import allocation


def from_a_pool(shape, dtype):
    return pinwire.Pool(shape, dtype, 2).get(0)


either_way = pytest.mark.parametrize("make", [pinwire.empty, from_a_pool])


@either_way
def test_shapes_and_dtypes_are_numpys(make):
    for shape in [(), 0, 5, np.int8(3), (2, 0, 3), [3, 4], (1,) * 32, 5000]:
        for dtype in ["float32", int, np.dtype(">u2"), "U3", "M8[s]", [("a", "i1"), ("b", "f8")]]:
            array, expected = make(shape, dtype), np.zeros(shape, dtype)
            array[...] = expected
            assert type(array) is np.ndarray and array.flags.c_contiguous
            assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
            assert array.ctypes.data % 64 == 0


@either_way
@pytest.mark.parametrize(
    ("shape", "dtype", "error", "text"),
    [
        ((3, -1), "u1", ValueError, "negative"),
        (2.0, "u1", TypeError, "shape must be"),
        ("12", "u1", TypeError, "shape must be"),
        (None, "u1", TypeError, "shape must be"),
        ((1,) * 65, "u1", ValueError, "dimensions"),
        (2**64, "u1", ValueError, "out of range"),
        ((2**40, 2**40), "u1", MemoryError, "1099511627776"),
        (3, object, TypeError, "plain data"),
        (3, [("a", object)], TypeError, "plain data"),
        (3, "S0", TypeError, "with a size"),
        (3, "nonsense", TypeError, "nonsense"),
    ],
)
def test_a_bad_shape_or_dtype(make, shape, dtype, error, text):
    with pytest.raises(error, match=text):
        make(shape, dtype)


def test_other_bad_arguments():
    for count, error in [(0, ValueError), (1.0, TypeError), (2**20 + 1, pinwire.LimitError)]:
        with pytest.raises(error, match=r"count must|may hold"):
            pinwire.Pool(1, "u1", count)
    for timeout, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="timeout"):
            pinwire.Pool(1, "u1", 1).get(timeout)
    with pytest.raises(ValueError, match="toaster"):
        pinwire.empty(1, device="toaster")


def test_live_arrays_never_overlap_whatever_is_freed_around_them():
    def churn(seed):
        dice, live = random.Random(seed), {}
        for turn in range(1500):
            slot = dice.randrange(40)
            if slot in live:
                array, value = live.pop(slot)
                assert (array == value).all()
            value = 1 + (turn + seed) % 255
            live[slot] = filled(int(2 ** dice.uniform(0, 17)), value), value
            if turn % 100 == 0:
                allocation.trim()

    for future in [in_thread(churn, seed) for seed in range(3)]:
        future.result(PATIENCE)


def test_a_slice_keeps_the_memory_and_the_last_one_frees_it():
    array = filled(MIB, 7)
    place, part = array.ctypes.data, memoryview(array[5:9])
    del array
    other = filled(MIB, 8)
    assert bytes(part) == b"\7" * 4 and other.ctypes.data != place
    del part
    assert pinwire.empty(MIB, "u1").ctypes.data == place


def test_many_arrays_need_few_descriptors():
    kept = [pinwire.empty(100, "u1") for _ in range(100_000)]
    assert 0 < arenas.descriptors() <= 5 and arenas.memory() < 150 * len(kept)


@either_way
def test_pages_are_taken_at_allocation(make):
    array = make(5 * MIB, "u1")
    assert array.nbytes <= arenas.memory() < array.nbytes + 65536 * 2


def test_idle_memory_goes_back_by_itself_and_so_does_the_peers_mapping(wire):
    def receive(conn):
        conn.recv()
        time.sleep(PATIENCE)

    conn, child = wire.spawn(receive)
    kept = filled(100, 3)
    conn.send(filled(8 * MIB, 1))
    assert arenas.memory() > 8 * MIB and arenas.mappings(child.pid) == 1
    assert eventually(lambda: arenas.memory() < MIB, 5)
    assert eventually(lambda: arenas.mappings(child.pid) + arenas.descriptors(child.pid) == 0, 2)
    assert arenas.mappings() == 1 and (kept == 3).all()


def test_idle_memory_is_bounded_but_for_one_array():
    arrays = [pinwire.empty(60 * MIB, "u1") for _ in range(5)]
    arrays.clear()
    assert arenas.comes_to(240, 1)
    pinwire.empty(257 * MIB, "u1")
    assert arenas.comes_to(257, 1)


@either_way
def test_more_than_the_machine_has_raises_with_the_sizes(make):
    with pytest.raises(MemoryError, match=r"(1099511627776|2199023255552) bytes.*: \d+ are left"):
        make(2**40, "u1")
    assert arenas.memory() == 0 and make(MIB, "u1").nbytes == MIB


@pytest.fixture
def leave(monkeypatch):
    """Sets the headroom, as a function of the memory that the heap has."""
    return lambda left: monkeypatch.setattr(
        allocation, "headroom", lambda: (left(arenas.memory()), "in this test")
    )


def test_idle_memory_gives_way_before_a_shortage_is_raised(leave):
    leave(lambda used: 40 * MIB - used)
    pinwire.empty(30 * MIB, "u1")
    kept = pinwire.empty(15 * MIB, "u1")
    with pytest.raises(MemoryError, match=f"{30 * MIB} bytes.* are left in this test"):
        pinwire.empty(30 * MIB, "u1")
    assert arenas.comes_to(kept.nbytes // MIB, 1)


def test_headroom_that_others_take_meanwhile_is_noticed(leave):
    leave(lambda used: 120 * MIB - 2 * used)
    with pytest.raises(MemoryError, match=f"{100 * MIB} bytes"):
        pinwire.empty(100 * MIB, "u1")
    assert arenas.memory() == 0


@pytest.mark.parametrize(
    ("line", "top", "files", "prefix"),
    [
        ("0::/a/b", "", ("memory.max", "memory.current"), ""),
        ("4:memory:/a/b", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_the_tightest_cgroup_sets_the_headroom(monkeypatch, tmp_path, line, top, files, prefix):
    for folder, limit in [("", 9000), ("a", 1000), ("a/b", "max")]:
        path = tmp_path / top / folder
        path.mkdir(exist_ok=True)
        (path / files[0]).write_text(f"{limit}\n")
        (path / files[1]).write_text("700\n")
        (path / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 3\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/other\n{line}\n")
    kind = "cgroup none rw,memory" if top else "cgroup2 none rw"
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / {tmp_path / top} rw - {kind}\n")
    monkeypatch.setattr(cgroups, "_OWN", tmp_path)
    assert free_memory.headroom() == (323, "under a cgroup limit of 1000 bytes")


def test_real_limits_raise_at_allocation(wire):
    def run():
        kept = filled(10, 1)
        limit = status_bytes("VmSize") + 400 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        pinwire.empty(33 * MIB, "u1")  # its idle arena has 256 MiB of addresses to give up
        pinwire.empty(32 * MIB, "u1")
        pinwire.empty(16 * MIB, "u1")
        with pytest.raises(MemoryError, match=f"{500 * MIB} bytes"):
            pinwire.empty(500 * MIB, "u1")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        with pytest.raises(OSError, match=r"shared memory.*\b3\b"):
            pinwire.empty(MIB, "u1")
        assert kept.sum() == filled(10, 1).sum()

    wire.fork(run).finish()


def test_a_pool_hands_out_its_own_arrays_again():
    pool = pinwire.Pool((4, 1000), "f4", 3)
    held = [pool.get(0) for _ in range(3)]
    places = {array.ctypes.data for array in held}
    for timeout in 0, 0.05:
        start = time.monotonic()
        with pytest.raises(TimeoutError, match="3 arrays"):
            pool.get(timeout)
        assert timeout <= time.monotonic() - start < timeout + 1
    held.clear()
    allocation.trim()
    assert arenas.memory() >= 3 * 16000
    held = [pool.get(0) for _ in range(3)]
    assert len(places) == 3 and {array.ctypes.data for array in held} == places


def test_threads_take_turns_with_a_pool():
    pool = pinwire.Pool(100, "u1", 2)

    def work(value):
        for _ in range(200):
            array = pool.get(PATIENCE)
            array[:] = value
            os.sched_yield()
            assert (array == value).all()
            del array

    for future in [in_thread(work, value) for value in range(5)]:
        future.result(PATIENCE)


def test_an_array_outlasts_its_pool():
    array = pinwire.Pool(MIB, "u1", 8).get()
    array[:] = 4
    allocation.trim()
    assert arenas.comes_to(1, 1) and (array == 4).all()


def test_ctrl_c_ends_a_wait_for_the_pool(wire):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = pinwire.Pool(1, "u1", 1)
        held = pool.get()
        with pytest.raises(KeyboardInterrupt):
            waiting.set()
            pool.get()
        del held
        pool.get(0)

    waiting = Flag()
    child = wire.fork(run)
    waiting.wait()
    assert eventually(lambda: is_asleep(child.pid))
    child.signal(signal.SIGINT)
    child.finish()


def test_a_pickled_or_forked_pool_has_arrays_of_its_own(wire):
    def use(pool):
        array = pool.get(0)
        array[:] = 9
        assert (array.shape, array.dtype) == ((2, 3), np.int16)
        with pytest.raises(TimeoutError):
            pool.get(0)

    pool = pinwire.Pool((2, 3), "i2", 1)
    held = pool.get()
    held[:] = 1
    use(pickle.loads(pickle.dumps(pool)))
    wire.fork(use, pool).finish()
    assert (held == 1).all()


@either_way
def test_neither_side_of_a_fork_reuses_what_the_other_sees(wire, make):
    def child_checks():
        dropped.wait()
        assert (box[0] == 1).all()
        box.clear()
        allocation.trim()
        make(MIB, "u1")[:] = 4

    box, dropped = [make(MIB, "u1"), make(MIB, "u1")], Flag()
    box[0][:], box[1][:] = 1, 2
    child = wire.fork(child_checks)
    del box[0]
    filled(MIB, 3)
    allocation.trim()
    dropped.set()
    child.finish()
    assert (box[0] == 2).all()


def test_a_child_keeps_no_arena_that_it_has_no_array_in(wire):
    def check():
        assert arenas.mappings() + arenas.descriptors() == 0

    pool = pinwire.Pool(MIB, "u1", 1)
    place = pool.get().ctypes.data
    wire.fork(check).finish()
    assert pool.get(0).ctypes.data == place


@pytest.mark.parametrize("returned", [1, 5, 9])
def test_an_arena_is_closed_though_an_older_cell_came_free_as_it_was_made(wire, returned):
    def allocate():
        near, far = pinwire.pair()
        arrays = [pinwire.empty(MIB, "u1") for _ in range(12)]  # which fill two arenas
        near.send(arrays, copy=False)
        views = far.recv(timeout=PATIENCE)
        arrays.clear()
        del views[returned]
        pinwire.empty(MIB, "u1")
        views.clear()
        near.close()
        far.close()
        allocation.trim()
        assert eventually(lambda: not arenas.descriptors(), 1)

    wire.fork(allocate).finish()
