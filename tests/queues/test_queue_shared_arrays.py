"""Arrays of `pinwire.empty`: as views in items, and as the arguments of processes."""

import multiprocessing
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import leaks, queue_users
from support.peers import PATIENCE
from support.stage import MIB, Flag, pattern, same

import pinwire
import pinwire.multiprocessing as mp
from pinwire._queue.items import shared_arrays


def filled(size, seed=0):
    array = pinwire.empty(size, "u1")
    array[:] = pattern(size, seed)
    return array


def test_copy_false_gives_read_only_views_and_copies_the_rest():
    items, shared, private = mp.Queue(), filled(MIB).reshape(1024, -1), pattern(9000)
    items.put([shared[::-2, 5:].T, shared[3], private], copy=False)
    items.put(shared)
    shared[:], private[:] = 7, 7
    strided, row, copy = items.get()
    assert strided.shape == (1019, 512) and (strided == 7).all() and (row == 7).all()
    assert not strided.flags.writeable and same(copy, pattern(9000))
    assert same(items.get().ravel(), pattern(MIB))


def test_views_outlive_their_producer_and_reach_consumers_in_any_order(wire):
    def produce(name):
        for number in range(40):
            items.put((name + number, filled(5000, name + number)), copy=False)
        os.kill(os.getpid(), signal.SIGKILL)

    def consume():
        before = leaks.descriptors()
        kept = list(iter(items.get, None))
        assert leaks.descriptors() == before
        assert all(same(view, pattern(5000, seed)) for seed, view in kept)
        assert not any(view.flags.writeable for _, view in kept)
        counts.put(len(kept))

    items, counts = mp.Queue(), mp.Queue()
    for producer in [wire.fork(produce, name) for name in (0, 100, 200)]:
        producer.finish(-signal.SIGKILL)
    for _ in range(3):
        items.put(None)
    for consumer in [wire.fork(consume) for _ in range(3)]:
        consumer.finish()
    assert sum(counts.get() for _ in range(3)) == 120


def test_a_pool_gets_an_array_back_only_when_the_consumer_drops_it():
    items, pool = mp.Queue(), pinwire.Pool(MIB, "u1", 1)
    for _ in range(600):  # more than the socket holds
        items.put(pool.get(0), copy=False)
        view = items.get()
        with pytest.raises(TimeoutError):
            pool.get(0)
        del view


def test_a_pool_gets_back_what_a_killed_consumer_held(wire):
    def consume():
        _view = items.get()
        os.kill(os.getpid(), signal.SIGKILL)

    items = mp.Queue()
    consumer = wire.fork(consume)
    pool = pinwire.Pool(MIB, "u1", 2)
    items.put(pool.get(0), copy=False)
    consumer.finish(-signal.SIGKILL)
    items.put(pool.get(0), copy=False)
    pool.get(PATIENCE)


def test_a_view_that_a_fork_inherited_is_not_reused(wire):
    def consume():
        view = items.get()
        child = mp.Process(target=lambda: (reused.wait(), results.put(view.copy())))
        child.start()
        view = None
        dropped.set()
        child.join()

    items, results, dropped, reused = mp.Queue(), mp.Queue(), Flag(), Flag()
    consumer = wire.fork(consume)
    pool = pinwire.Pool(MIB, "u1", 1)
    array = pool.get(0)
    array[:] = 1
    items.put(array, copy=False)
    del array
    dropped.wait()
    pool.get(PATIENCE)[:] = 2
    reused.set()
    assert (results.get(timeout=PATIENCE) == 1).all()
    consumer.finish()


def test_arrays_are_copied_once_the_socket_is_full():
    items, shared = mp.Queue(), filled(100)
    for _ in range(1200):
        items.put(shared, copy=False)
    arrays = [items.get() for _ in range(1200)]
    assert all(same(array, shared) for array in arrays)
    assert not arrays[0].flags.writeable


def test_arrays_beyond_the_limits_on_views_are_copied(monkeypatch):
    items, arrays = mp.Queue(), [filled(100, seed) for seed in range(260)]
    items.put(arrays, copy=False)
    got = items.get()
    assert all(map(same, got, arrays))
    assert [array.flags.writeable for array in got] == [False] * 250 + [True] * 10
    monkeypatch.setattr(shared_arrays, "MAX_BORROWED", 250)
    items.put(arrays[0], copy=False)
    copy = items.get()
    assert copy.flags.owndata and same(copy, arrays[0])


def test_arguments_of_a_process_stay_shared(context):
    shared, private = pinwire.empty((4, 4)), np.zeros(4)
    shared[:] = 0
    method = context.get_start_method()
    arguments = method, [shared[1, ::2], private], shared[2]
    child = context.Process(target=queue_users.fill_and_pass_on, args=arguments)
    child.start()
    child.join(PATIENCE)
    with context.Pool(1, queue_users.keep, [shared[3]]) as pool:
        pool.apply(queue_users.fill_kept, [4])
    assert shared.tolist() == [[0] * 4, [1, 0, 1, 0], [2] * 4, [4] * 4]
    assert not private.any()


def test_a_process_may_refer_to_another_that_has_not_started():
    context = mp.get_context("spawn")
    items = context.Queue()
    first, second = (context.Process(target=items.put, args=[name]) for name in "ab")
    first.neighbour, second.neighbour = second, first
    first.start()
    assert items.get(timeout=PATIENCE) == "a"
    first.join(PATIENCE)


def test_the_standard_module_still_copies_them():
    shared = filled(100)
    assert not np.shares_memory(pickle.loads(ForkingPickler.dumps(shared)), shared)
    child = multiprocessing.get_context("spawn").Process(target=shared.fill, args=[0])
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0 and same(shared, pattern(100))
