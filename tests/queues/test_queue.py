"""Queues between real processes: order, bounds, errors and waits."""

import multiprocessing.queues
import os
import pickle
import queue
import select
import signal
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
from support import queue_users
from support.peers import PATIENCE, eventually, in_thread
from support.queue_users import CannotBePickled, CannotBeUnpickled
from support.stage import MIB, is_asleep, pattern, same

import pinwire.multiprocessing as mp


def test_items_go_both_ways_under_every_start_method(context):
    there, back = context.JoinableQueue(2), context.SimpleQueue()
    child = context.Process(target=queue_users.relay, args=(there, back))
    child.start()
    for size in 0, 1, 3000, 70_000, 3 * MIB:
        there.put({"size": size, "bytes": pattern(size)})
    there.join(PATIENCE)
    there.put("end")
    child.join(PATIENCE)
    assert child.exitcode == 0
    for size in 0, 1, 3000, 70_000, 3 * MIB:
        item = back.get()
        assert item["size"] == size and same(item["bytes"], pattern(size))
    assert back.empty()


@pytest.mark.parametrize("maxsize", [0, 1, 5])
def test_each_item_of_many_producers_reaches_one_consumer_in_order(wire, maxsize):
    items, reports, count = mp.Queue(maxsize), mp.Queue(), 1500

    def produce(name):
        for number in range(count):
            items.put((name, number, bytes([number % 256]) * (number % 7 * 900)))

    def consume():
        got = []
        for name, number, data in iter(items.get, None):
            assert data == bytes([number % 256]) * (number % 7 * 900)
            assert not maxsize or items.qsize() <= maxsize
            got.append((name, number))
        reports.put(got)

    consumers = [wire.fork(consume) for _ in range(3)]
    for producer in [wire.fork(produce, name) for name in range(3)]:
        producer.finish()
    for _ in consumers:
        items.put(None)
    shares = [reports.get(timeout=PATIENCE) for _ in consumers]
    for share in shares:
        assert sorted(share, key=lambda item: item[0]) == sorted(share)
    everything = sorted(item for share in shares for item in share)
    assert everything == [(name, number) for name in range(3) for number in range(count)]


def test_threads_share_a_queue():
    def produce(first):
        for number in range(first, first + 100):
            items.put(np.full([1, 20_000, 600_000][number % 3], number))

    def consume():
        return [int(array[-1]) for array in iter_arrays() if (array == array[0]).all()]

    def iter_arrays():
        while (array := items.get()) is not None:
            yield array

    items = mp.Queue(4)
    consumers = [in_thread(consume) for _ in range(2)]
    for producer in [in_thread(produce, first) for first in (0, 100)]:
        producer.result(PATIENCE)
    for _ in consumers:
        items.put(None)
    got = [number for consumer in consumers for number in consumer.result(PATIENCE)]
    assert sorted(got) == list(range(200))


def test_an_item_outlives_its_producer_and_precedes_any_later_one(wire):
    def produce(number):
        items.put((number, pattern(MIB, number)))
        os.kill(os.getpid(), signal.SIGKILL)

    items = mp.Queue()
    for number in range(3):
        wire.fork(produce, number).finish(-signal.SIGKILL)
    for number in range(3):
        got, array = items.get_nowait()
        assert got == number and same(array, pattern(MIB, number))


def test_put_takes_a_snapshot_with_no_reader_and_no_thread():
    items, array, threads = mp.Queue(), pattern(40 * MIB), threading.active_count()
    items.put([array])
    array[:] = 0
    assert threading.active_count() == threads
    assert same(items.get_nowait()[0], pattern(40 * MIB))


def test_a_long_backlog_keeps_its_order():
    items = mp.Queue()
    for lap in range(3):
        for number in range(20_000):
            items.put(number)
        assert items.qsize() == 20_000 + lap
        assert [items.get() for _ in range(19_999)] == [
            *range(20_000 - lap, 20_000),
            *range(19_999 - lap),
        ]


def test_a_full_queue_makes_put_wait():
    items = mp.Queue(2)
    assert (items.empty(), items.full(), items.qsize()) == (True, False, 0)
    items.put(1)
    items.put_nowait(2)
    assert (items.empty(), items.full(), items.qsize()) == (False, True, 2)
    for timeout in 0, -1, 0.01, timedelta(milliseconds=10), np.float32(0.01):
        with pytest.raises(queue.Full):
            items.put(3, timeout=timeout)
    with pytest.raises(queue.Full):
        items.put(3, False, PATIENCE)
    waiting = in_thread(items.put, 3)
    assert [items.get(timeout=PATIENCE) for _ in range(3)] == [1, 2, 3]
    waiting.result(PATIENCE)
    with pytest.raises(queue.Empty):
        items.get(timeout=0.01)
    with pytest.raises(queue.Empty):
        items.get_nowait()


def test_bad_arguments_name_their_fault():
    with pytest.raises(TypeError, match=r"timeout must be a number.*got str"):
        mp.Queue().get(timeout="1")
    with pytest.raises(ValueError, match=r"timeout must be.*nan"):
        mp.Queue().put(1, timeout=float("nan"))
    with pytest.raises(TypeError, match="integer"):
        mp.Queue(1.5)
    with pytest.raises(RuntimeError, match="only be shared between processes through inheritance"):
        pickle.dumps(mp.Queue())


def test_an_item_that_cannot_be_pickled_or_unpickled_fails_alone():
    items = mp.JoinableQueue(2)
    with pytest.raises(OverflowError, match="no pickle"):
        items.put([pattern(MIB), CannotBePickled()])
    items.put([pattern(MIB), CannotBeUnpickled()])
    items.put("next")
    with pytest.raises(LookupError, match="no unpickle"):
        items.get()
    assert items.get_nowait() == "next"
    items.task_done()
    with pytest.raises(TimeoutError, match="unfinished tasks"):
        items.join(0)
    items.task_done()
    items.join()
    with pytest.raises(ValueError, match="too many times"):
        items.task_done()


@pytest.mark.parametrize("is_killed", [True, False])
def test_join_waits_for_every_task_but_those_of_a_killed_consumer(wire, is_killed):
    def take_one():
        tasks.get()
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)

    def assert_unfinished():
        with pytest.raises(TimeoutError):
            tasks.join(0.01)

    tasks = mp.JoinableQueue()
    tasks.put(1)
    tasks.put(2)
    wire.fork(take_one).finish(-signal.SIGKILL if is_killed else 0)
    assert_unfinished()
    tasks.get()
    assert_unfinished()
    tasks.task_done()
    if not is_killed:  # it may have passed its task on
        assert_unfinished()
        tasks.task_done()
    tasks.join(0)


def test_a_closed_queue_refuses_use_here_and_serves_the_others(wire):
    def close():
        items.put("before")
        items.close()
        items.join_thread()
        assert items.qsize() == 1
        for call in items.get, lambda: items.put(1):
            with pytest.raises(ValueError, match="is closed"):
                call()
        simple.close()
        with pytest.raises(OSError, match="handle is closed"):
            simple.get()

    items, simple = mp.Queue(), mp.SimpleQueue()
    wire.fork(close).finish()
    assert items.get_nowait() == "before"


@pytest.mark.parametrize("call", ["get", "put", "join"])
def test_ctrl_c_ends_a_wait_and_loses_nothing(wire, call):
    def wait():
        with pytest.raises(KeyboardInterrupt):
            started.put(None)
            {"get": items.get, "put": lambda: items.put(2), "join": items.join}[call]()

    items, started = mp.JoinableQueue(1), mp.Queue()
    if call != "get":
        items.put(1)
    child = wire.fork(wait)
    started.get(timeout=PATIENCE)
    assert eventually(lambda: is_asleep(child.pid))
    child.signal(signal.SIGINT)
    child.finish()
    assert items.qsize() == (call != "get")


def test_the_others_notice_an_item_when_the_woken_consumer_dies(wire):
    items, results = mp.Queue(), mp.Queue()
    consumers = []
    for _ in range(2):
        consumers.append(wire.fork(lambda: results.put(items.get())))
        assert eventually(lambda: is_asleep(consumers[-1].pid))
    consumers[0].stop()
    items.put("item")
    consumers[0].kill()
    assert results.get(timeout=PATIENCE) == "item"


def test_waiting_takes_under_one_percent_of_a_core(wire):
    def idle():
        near, _far = mp.Pipe()
        in_thread(mp.Queue().get)
        in_thread(near.recv)

        def load():
            start = time.process_time()
            time.sleep(0.3)
            return (time.process_time() - start) / 0.3

        assert any(load() < 0.01 for _ in range(6))
        os._exit(0)

    wire.fork(idle).finish()


def test_several_queues_can_be_waited_for_by_their_readers():
    first, second = mp.Queue(), mp.SimpleQueue()
    second.put(1)
    readers = [first._reader, second._reader]
    assert multiprocessing.connection.wait(readers, 0) == [second._reader]
    assert second.get() == 1
    assert select.select(readers, [], [], 0)[0] == []


class Named(mp.queues.Queue):
    def __init__(self, name, ctx):
        super().__init__(ctx=ctx)
        self.name = name

    def __getstate__(self):
        return super().__getstate__(), self.name

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.name = state[1]

    def put(self, obj, *args):
        super().put((self.name, obj), *args)


def test_a_queue_is_a_standard_one_and_can_be_subclassed():
    assert isinstance(mp.Queue(), multiprocessing.queues.Queue)
    assert isinstance(mp.JoinableQueue(), multiprocessing.queues.JoinableQueue)
    assert isinstance(mp.SimpleQueue(), multiprocessing.queues.SimpleQueue)
    named = Named("name", mp.get_context())
    named.put_nowait(1)
    assert named.get() == ("name", 1)
