"""`Pool` and `ProcessPoolExecutor`, and the standard ones on pinwire's contexts."""

import concurrent.futures
import itertools
import multiprocessing.pool
import os
import resource
import signal
import sys
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support.peers import PATIENCE, eventually
from support.queue_users import (
    CannotBePickled,
    CannotBeUnpickled,
    die_before_a_child,
    die_if,
    fail,
    identity,
    keep,
    make_large_result,
    nap,
)
from support.stage import MIB, linger, pattern, same

import pinwire.multiprocessing as mp


def test_both_pools_give_the_standard_results(context):
    array = pattern(3 * MIB)
    with context.Pool(1) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool)
        assert pool.map(abs, range(-5000, 0)) == list(range(5000, 0, -1))
        assert list(pool.imap(identity, [None, 0])) == [None, 0]
        assert same(pool.apply(identity, [array]), array)
    with mp.ProcessPoolExecutor(1, context) as executor:
        assert isinstance(executor, concurrent.futures.ProcessPoolExecutor)
        assert list(executor.map(abs, range(-300, 0))) == list(range(300, 0, -1))
        assert same(executor.submit(identity, value=array).result(), array)


def test_the_standard_pools_run_on_a_context():
    with multiprocessing.pool.Pool(2, context=mp.get_context("fork")) as pool:
        assert pool.map(abs, range(-100, 0), 1) == list(range(100, 0, -1))
        pool.map_async(nap, [0.001] * 1000, 1)
    with concurrent.futures.ProcessPoolExecutor(2, mp.get_context("fork")) as executor:
        assert list(executor.map(abs, range(-100, 0))) == list(range(100, 0, -1))


def test_an_exception_arrives_with_its_traceback():
    with mp.Pool(1) as pool, mp.ProcessPoolExecutor(1) as executor:
        for get in pool.apply_async(fail, ["text"]).get, executor.submit(fail, "text").result:
            with pytest.raises(LookupError, match="text") as caught:
                get(PATIENCE)
            assert "in fail\n    raise LookupError(text)" in str(caught.value.__cause__)


def test_a_task_or_result_that_cannot_travel_fails_alone_in_a_pool():
    with mp.Pool(1) as pool:
        for function, arguments, error, text in [
            (identity, [CannotBePickled()], OverflowError, "no pickle"),
            (identity, [CannotBeUnpickled()], LookupError, "no unpickle"),
            (CannotBePickled, [], multiprocessing.pool.MaybeEncodingError, "no pickle"),
            (CannotBeUnpickled, [], LookupError, "no unpickle"),
        ]:
            with pytest.raises(error, match=text):
                pool.apply_async(function, arguments).get(PATIENCE)
            assert pool.apply(abs, [-1]) == 1


def test_a_call_or_result_that_cannot_be_pickled_fails_alone_in_an_executor():
    with mp.ProcessPoolExecutor(1) as executor:
        futures = [executor.submit(identity, CannotBePickled()), executor.submit(CannotBePickled)]
        naps = [executor.submit(nap, 0.01) for _ in range(5)]
        futures.append(executor.submit(identity, CannotBePickled()))  # sent by the manager
    assert all(type(future.exception()) is OverflowError for future in futures)
    assert len({future.result() for future in naps}) == 1


def test_a_killed_workers_task_raises_and_the_pool_goes_on():
    with mp.Pool(1) as pool:
        pid = pool.apply(os.getpid)
        with pytest.raises(BrokenProcessPool, match=f"pid {pid} was killed by SIGKILL"):
            pool.apply(die_if, [True])
        with pytest.raises(BrokenProcessPool, match="exited with status 3"):
            pool.apply(sys.exit, [3])
        results = [pool.apply_async(die_if, [number % 10 == 5, number]) for number in range(30)]
        pool.close()
        pool.join()
    survivors = [result.get() for result in results if result.successful()]
    assert survivors == [number for number in range(30) if number % 10 != 5]


class KillsItsReader:
    def __reduce__(self):
        return die_if, (True,)


def test_a_worker_killed_while_it_unpickles_fails_that_task():
    with mp.Pool(2) as pool, pytest.raises(BrokenProcessPool, match="SIGKILL"):
        pool.map_async(identity, [1, (pattern(MIB), KillsItsReader()), 3], 1).get(PATIENCE)


def test_an_executor_notices_a_killed_worker_whose_child_lives():
    near, far = mp.Pipe()
    with mp.ProcessPoolExecutor(1, None, keep, (far,)) as executor:
        try:
            error = executor.submit(die_before_a_child).exception(PATIENCE)
        finally:
            near.send(None)
    assert type(error) is BrokenProcessPool and "SIGKILL" in str(error)


def test_a_pool_notices_a_killed_worker_whose_child_lives():
    near, far = mp.Pipe()
    with mp.Pool(1, keep, (far,)) as pool:
        try:
            with pytest.raises(BrokenProcessPool, match="SIGKILL"):
                pool.apply_async(die_before_a_child).get(PATIENCE)
        finally:
            near.send(None)


@pytest.mark.parametrize("make", [mp.Pool, mp.ProcessPoolExecutor])
def test_a_pool_whose_queues_can_get_no_memory_is_refused_at_once(wire, make):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises((OSError, MemoryError), match="ulimit -f"):
            make(1)

    wire.fork(run).finish()


def test_a_slow_callback_holds_the_workers_back():
    resume, started = threading.Event(), mp.Queue()
    with mp.Pool(1, keep, [started]) as pool:
        pool.apply_async(int, callback=lambda _: resume.wait(PATIENCE))
        results = [pool.apply_async(make_large_result) for _ in range(6)]
        try:
            assert eventually(lambda: started.qsize() >= 3)
            time.sleep(0.2)
            assert started.qsize() == 3
        finally:
            resume.set()
        assert all(len(result.get(PATIENCE)) == 16 * MIB for result in results)


def test_workers_that_retire_fail_no_task():
    with mp.Pool(2, maxtasksperchild=1) as pool:
        assert len(set(pool.map(nap, [0] * 8, 1))) == 8


def test_imap_takes_its_input_only_as_the_workers_do():
    taken = itertools.count()
    with mp.Pool(1, linger) as pool:
        pool.imap(identity, (bytes(1000) for _ in taken))
        time.sleep(0.1)
    assert next(taken) < 100


def test_workers_end_with_their_pools_process(wire):
    def run():
        pool = mp.Pool(1)
        pids.put(pool.apply(os.getpid))
        os.kill(os.getpid(), signal.SIGKILL)

    def has_ended():
        try:
            return ") Z" in status.read_text()
        except OSError:
            return True

    pids = mp.Queue()
    wire.fork(run).finish(-signal.SIGKILL)
    status = Path(f"/proc/{pids.get()}/stat")
    assert eventually(has_ended)


def test_a_killed_worker_breaks_an_executor_and_is_named():
    with mp.ProcessPoolExecutor(1) as executor:
        named = f"pid {executor.submit(os.getpid).result()} was killed by SIGKILL"
        napping = executor.submit(nap, 0.05)
        futures = [executor.submit(die_if, True), *(executor.submit(abs, 1) for _ in range(5))]
        for future in futures:
            with pytest.raises(BrokenProcessPool, match=named):
                future.result(PATIENCE)
        assert napping.result()
        with pytest.raises(BrokenProcessPool, match=named):
            executor.submit(abs, 1)


def test_an_executor_cancels_waiting_calls_and_ends_when_dropped():
    executor = mp.ProcessPoolExecutor(1)
    futures = [executor.submit(nap, 0.02) for _ in range(20)]
    assert futures[10].cancel()
    executor.shutdown(cancel_futures=True)
    assert futures[0].result() and futures[-1].cancelled()

    executor = mp.ProcessPoolExecutor(1)
    future, manager = executor.submit(nap, 0.02), executor._executor_manager_thread
    executor = weakref.ref(executor)
    manager.join(PATIENCE)
    assert executor() is None and not manager.is_alive() and future.result(0)


class Interrupts:
    def __reduce__(self):
        raise KeyboardInterrupt


def test_ctrl_c_in_submit_leaves_the_executor_whole():
    with mp.ProcessPoolExecutor(1) as executor:
        executor.submit(abs, 1).result()
        try:
            error = executor.submit(identity, Interrupts()).exception(PATIENCE)
        except KeyboardInterrupt as raised:  # unless the manager happened to send the call
            error = raised
        assert type(error) is KeyboardInterrupt
        assert executor.submit(abs, -1).result(PATIENCE) == 1
