"""A queue pair that fails, or a path that falls silent, is noticed and loses nothing."""

import ctypes
import os
import time
from contextlib import ExitStack

import numpy as np
import pytest
from support import fabric, hosts
from support.payloads import noise, same
from support.peers import PATIENCE, eventually
from support.stage import MIB

import pinwire

PEER_TIMEOUT = 6
BY_WIRE = {"provider": "rxe1", "far": {"provider": "rxe2"}, "peer_timeout": PEER_TIMEOUT}


def echo(conn):
    for message in conn:
        conn.send(message)


def trip(conn, size, seed=0, timeout=PATIENCE):
    conn.send(noise(size, seed), timeout=timeout)
    assert same(conn.recv(timeout=timeout), noise(size, seed))


@pytest.fixture
def shape(cleanup):
    """Shapes the wire between two of the cards."""

    def set_up(rule):
        for interface in "near", "far":
            hosts.run(f"tc qdisc replace dev {interface} root {rule}")

    cleanup.callback(set_up, "pfifo")
    return set_up


def counters(conn):
    return conn.stats()["fabric"]


@pytest.mark.parametrize("size", [pytest.param(8, marks=pytest.mark.quick), 5000, MIB])
def test_a_silent_path_is_left_for_the_socket_within_peer_timeout(verbs, shape, size):
    conn, child = verbs.spawn(echo, **BY_WIRE)
    trip(conn, size)
    assert counters(conn)["card"] == "rxe1" and not counters(conn)["failed"]
    shape("netem loss 100%")
    trip(conn, size, 1, PEER_TIMEOUT)
    assert counters(conn)["failed"]
    trip(conn, size, 2)
    conn.close()
    child.finish()


def test_a_silent_path_is_noticed_by_a_sender_that_has_gone_on_to_other_work(verbs, shape):
    conn, child = verbs.spawn(lambda conn: (conn.recv(), os._exit(7)), **BY_WIRE)
    shape("netem loss 100%")
    conn.send("last words")
    child.finish(7, PEER_TIMEOUT)


def test_a_path_that_falls_silent_in_mid_read(verbs, shape):
    size = 4 * MIB
    conn, child = verbs.spawn(echo, **BY_WIRE)
    conn.send(np.ones(size, np.uint8), timeout=PATIENCE)
    shape("netem rate 2mbit")
    target = np.zeros(size, np.uint8)
    request = conn.irecv_into(target)
    assert eventually(lambda: target[0])
    shape("netem loss 100%")
    assert not target[-1]
    assert eventually(lambda: counters(conn)["failed"], PEER_TIMEOUT)
    request.wait(PATIENCE)
    assert target.all()
    conn.close()
    child.finish()


def test_a_stopped_peer_is_not_a_silent_path(verbs):
    conn, child = verbs.spawn(echo, peer_timeout=4)
    child.stop()
    for number in range(100):
        conn.send(number)
    time.sleep(4)
    child.resume()
    assert [conn.recv(timeout=PATIENCE) for _ in range(100)] == list(range(100))
    assert not counters(conn)["failed"]


@pytest.mark.parametrize(
    ("broken", "size"), [pytest.param(0, 8, marks=pytest.mark.quick), (0, MIB), (1, MIB)]
)
def test_a_failed_queue_pair_loses_nothing(verbs, broken, size):
    """The first queue pair carries packets, and the second reads."""

    def run():
        shim = ctypes.CDLL(fabric.HELPERS / "verbs/break_qp.so", os.RTLD_GLOBAL)
        with ExitStack() as cleanup:
            conn, _ = fabric.wire_for("fabric-verbs", cleanup).spawn(
                echo, peer_timeout=PEER_TIMEOUT
            )
            trip(conn, size)
            assert shim.break_qp(broken) == 0
            for seed in range(3):
                trip(conn, size, seed)
            assert counters(conn)["failed"] == (broken == 0)
            assert counters(conn)["restarts"] or not broken
            conn.close()

    verbs.fork(run).finish()


@pytest.mark.quick
def test_closing_while_the_peer_is_still_sending(verbs):
    def talk(conn):
        with pytest.raises((pinwire.PeerLostError, pinwire.ClosedError, BrokenPipeError)):
            while True:
                conn.send(b"more")

    conn, child = verbs.spawn(talk)
    conn.recv(timeout=PATIENCE)
    conn.close()
    child.finish()


def test_a_withdrawn_read_that_is_on_the_wire_never_lands(verbs, shape):
    size = 4 * MIB
    conn, child = verbs.spawn(lambda conn: conn.send(np.ones(size, np.uint8)), **BY_WIRE)
    shape("netem rate 8mbit")
    target = np.zeros(size, np.uint8)
    request = conn.irecv_into(target)
    assert eventually(lambda: target[0]) and request.cancel()
    target[:] = 0
    shape("pfifo")
    assert conn.recv(timeout=PATIENCE).all() and not target.any()
    child.finish()
