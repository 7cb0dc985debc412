"""Promise 9 in real namespaces."""

import os
from functools import partial

import numpy as np
import pytest
from support import namespaces
from support.peers import PATIENCE, Child, unique_address
from support.stage import MIB, Flag, linger, pattern, same, within

import pinwire


def exchange(conn, source, side):
    """Both processes hold `source` at one address, so reading the wrong one would succeed."""
    source[:] = pattern(source.size, side)
    request = conn.isend(source)
    assert same(conn.recv(), pattern(source.size, 1 - side))
    request.wait()


@pytest.mark.parametrize("cma", ["auto", "get", "put"])
def test_two_peers_that_are_both_pid_one_share_only_a_folder(wire, tmp_path, cma):
    address, source = f"shm://{tmp_path}/door", np.empty(3 * MIB, np.uint8)

    def serve():
        with pinwire.listen(address, cma=cma) as listener, listener.accept() as conn:
            exchange(conn, source, 0)
            assert list(conn.stats()["received"]["paths"]) == ["stream"]
            assert cma == "auto" or "PID namespace" in str(conn.stats()["fallbacks"])

    def visit():
        with pinwire.connect(address, cma=cma) as conn:
            exchange(conn, source, 1)

    contain = partial(namespaces.as_pid_one, also=namespaces.NETWORK)
    for child in [wire.fork(contain, serve), wire.fork(contain, visit)]:
        child.finish()


@pytest.mark.parametrize("cma", ["get", "put"])
@pytest.mark.parametrize("own_proc", [True, False], ids=["own proc", "host's proc"])
def test_a_pair_across_a_pid_namespace_that_sees_one_way(wire, cma, own_proc):
    source = np.empty(3 * MIB, np.uint8)
    outer, inner = pinwire.pair(cma=cma)
    child = wire.fork(lambda: namespaces.as_pid_one(exchange, inner, source, 1, own_proc=own_proc))
    inner.close()
    with outer:
        exchange(outer, source, 0)
    child.finish()


def test_death_is_seen_from_inside_a_pid_namespace(wire):
    address, connected, noticed = unique_address(), Flag(), Flag()

    def serve():
        with pinwire.listen(address) as listener, listener.accept() as conn:
            conn.recv()
            connected.set()
            with pytest.raises(pinwire.PeerLostError):
                conn.recv()
            noticed.set()

    def visit():
        conn = pinwire.connect(address)
        conn.send("here")
        linger()

    server, client = wire.fork(namespaces.as_pid_one, serve), wire.fork(visit)
    connected.wait()
    with within(1):
        client.kill()
        noticed.wait()
    server.finish()


def test_eight_workers_send_large_arrays_beside_a_small_dev_shm(wire):
    def work(address):
        with pinwire.connect(address) as conn:
            conn.send(source)

    def collect():
        namespaces.private_dev_shm(64_000_000)
        listener = wire.listen()
        workers = [Child(work, listener.address) for _ in range(8)]
        for conn in [listener.accept(PATIENCE) for _ in workers]:
            assert same(conn.recv().view(np.uint64), source.view(np.uint64))
            usage = os.statvfs("/dev/shm")
            assert usage.f_bfree == usage.f_blocks and not os.listdir("/dev/shm")
        for worker in workers:
            worker.finish()

    source = pattern(256 * MIB)
    wire.fork(collect).finish()


@pytest.mark.parametrize("disguise", [namespaces.become_stranger, namespaces.become_unmapped])
def test_another_user_is_refused_without_an_authkey(wire, disguise):
    def visit():
        disguise()
        with pytest.raises(pinwire.AuthError, match="authkey"):
            pinwire.connect(listener.address)

    listener = wire.listen()
    wire.fork(visit).finish()
    assert pinwire.wait([listener], 0) == []


def test_two_unmapped_users_are_not_taken_for_one(wire):
    def listen_and_connect():
        namespaces.become_unmapped()
        with pytest.raises(pinwire.AuthError, match="unknown"):
            pinwire.connect(wire.listen().address)

    wire.fork(listen_and_connect).finish()


@pytest.mark.parametrize("cma", ["auto", "get", "put"])
def test_another_user_with_the_authkey_exchanges_arrays(wire, cma):
    source = np.empty(3 * MIB, np.uint8)

    def visit():
        namespaces.become_stranger()
        with pinwire.connect(listener.address, authkey="secret", cma=cma) as conn:
            exchange(conn, source, 1)

    pattern(1)  # imports what it needs while this user can still read it
    listener = wire.listen(authkey="secret", cma=cma)
    child = wire.fork(visit)
    with listener.accept(PATIENCE) as conn:
        exchange(conn, source, 0)
    child.finish()
