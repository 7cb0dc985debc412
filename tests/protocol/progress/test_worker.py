"""Completion hooks start one step from another, with a worker or in the background."""

import time

import numpy as np
import pytest
from relay import Relay
from support.payloads import noise, same
from support.peers import PATIENCE, Wire, eventually, in_thread

COUNT = 20
every_size = pytest.mark.parametrize("size", [8, 3 << 20])


@pytest.fixture(params=["shm", "socket"])
def wire(request, cleanup):
    return Wire(cleanup, request.param)


def produce(conn, size):
    conn.recv()
    for number in range(COUNT):
        time.sleep(0.002 * (number % 2))  # so that the relay sleeps too
        conn.send(noise(size, number), number)


def consume(conn, size):
    for number in range(COUNT):
        assert same(conn.recv(number, timeout=PATIENCE), noise(size, number))


def start(wire, size):
    source, producer = wire.spawn(produce, size)
    target, consumer = wire.spawn(consume, size)
    relay = Relay(source, target, np.zeros(size, "u1"), COUNT)
    return relay, source, [producer, consumer]


@every_size
def test_hooks_go_on_while_nobody_calls_and_never_hold_the_gil(wire, size):
    relay, source, children = start(wire, size)
    source.send("go")
    for child in children:
        child.finish()
    assert eventually(lambda: relay.left == 0)
    assert (relay.error, relay.hooks, relay.hooks_with_gil) == (0, 2 * COUNT, 0)
    assert relay.hooks_in_owner < COUNT


@every_size
def test_the_caller_of_a_worker_does_the_work_of_both_connections(wire, size):
    relay, source, children = start(wire, size)
    source.send("go")
    assert relay.wait(PATIENCE)
    assert (relay.left, relay.error, relay.hooks_with_gil) == (0, 0, 0)
    assert relay.hooks_in_owner > COUNT
    for child in children:
        child.finish()


def test_a_hook_that_its_own_post_finishes_runs_without_the_gil(wire):
    (first, source), (target, last) = wire.pair(), wire.pair()
    first.send(noise(8))
    assert source.poll(PATIENCE)
    relay = Relay(source, target, np.zeros(8, "u1"), 1)
    assert (relay.left, relay.hooks_in_owner, relay.hooks_with_gil) == (0, 2, 0)
    assert same(last.recv(timeout=PATIENCE), noise(8))


@pytest.mark.parametrize("ending", ["death", "close"])
def test_a_worker_sleeps_until_its_deadline_or_the_end_of_a_connection(wire, ending):
    relay, source, (producer, _) = start(wire, 8)
    used = time.thread_time()
    assert not relay.wait(0.3)
    assert time.thread_time() - used < 0.1
    end = producer.kill if ending == "death" else source.close
    ended = in_thread(lambda: time.sleep(0.02) or end())
    assert relay.wait(PATIENCE) and relay.error
    ended.result(PATIENCE)


def test_a_worker_sleeps_although_the_peer_of_one_connection_has_gone(wire):
    relay, _, (producer, consumer) = start(wire, 8)
    consumer.kill()
    used = time.thread_time()
    assert not relay.wait(0.3)
    assert time.thread_time() - used < 0.1
    producer.kill()
    assert relay.wait(PATIENCE)
