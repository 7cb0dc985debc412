"""Promises 2 and 3: a finished send is delivered, and a dead peer is a PeerLostError."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from support.peers import PATIENCE, eventually, in_thread
from support.stage import MIB, Flag, linger, pattern, same, shared, within

import pinwire

SIZES = [0, 8, 2049, 5000, 65_536, 65_536]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_finished_sends_outlive_their_sender(wire):
    def produce(conn):
        for seed, size in enumerate(SIZES):
            conn.send(pattern(size, seed))
        if wire.transport != "shm":
            conn.close()
        die()

    conn, child = wire.spawn(produce)
    child.finish(-signal.SIGKILL)
    with pytest.raises(BrokenPipeError):
        conn.send(1, sync=True)
    for seed, size in enumerate(SIZES):
        assert same(conn.recv(), pattern(size, seed))
    with pytest.raises(pinwire.PeerLostError if wire.transport == "shm" else EOFError):
        conn.recv()


def test_a_large_send_is_delivered_though_its_sender_dies_next(wire):
    def produce(conn):
        conn.send(pattern(5 * MIB))
        if wire.transport != "shm":
            conn.close()
        die()

    conn, child = wire.spawn(produce)
    request = conn.irecv()
    child.finish(-signal.SIGKILL)
    assert same(request.wait(PATIENCE), pattern(5 * MIB))


def test_close_finishes_the_sends_that_were_posted(wire):
    def produce(conn):
        for seed in range(3):
            conn.isend(pattern(MIB, seed))
        conn.close()
        die()

    conn, _ = wire.spawn(produce)
    received = list(conn)
    assert len(received) == 3
    assert all(same(array, pattern(MIB, seed)) for seed, array in enumerate(received))


@pytest.mark.parametrize("size", [60_000, 4 * MIB])
def test_a_killed_sender_leaves_whole_messages_only(wire, size):
    def produce(conn, sent):
        source = np.empty(size, np.uint8)
        while True:
            source[:] = sent[0] % 250 + 1
            conn.send(source)
            sent[0] += 1

    for delay in (0, 0.001, 0.003):
        sent, count = shared(1, np.int64), 0
        conn, child = wire.spawn(produce, sent)
        with pytest.raises(pinwire.PeerLostError):
            for array in conn:
                assert array.size == size and array.min() == array.max() == count % 250 + 1
                count += 1
                if count == 2:
                    killer = in_thread(lambda c=child, d=delay: (time.sleep(d), c.kill()))
        killer.result(PATIENCE)
        assert count <= sent[0] + 1
        assert count >= sent[0] or wire.transport != "shm"


def test_death_ends_every_kind_of_wait_within_a_second(wire):
    conn, child = wire.spawn(linger)
    near, far = wire.pair()
    large = pattern(MIB)
    waits = [
        in_thread(conn.recv),
        in_thread(conn.recv_into, large.copy(), 5),
        in_thread(conn.send, large),
        in_thread(conn.send, 1, sync=True),
        in_thread(conn.probe, timeout=None),
        in_thread(conn.irecv(7).wait),
        in_thread(pinwire.wait_all, [conn.isend(large)]),
        in_thread(conn.call, "name"),
    ]
    readiness = [in_thread(pinwire.wait, [near, conn]), in_thread(conn.poll, None)]
    time.sleep(0.05)  # most are then asleep
    assert not any(wait.done() for wait in waits + readiness)
    with within(1):
        child.signal(signal.SIGKILL)
        errors = [type(wait.exception(PATIENCE)) for wait in waits]
        assert [wait.result(PATIENCE) for wait in readiness] == [[conn], True]
    assert errors == [pinwire.PeerLostError] * len(waits)
    near.send("others carry on")
    assert far.recv() == "others carry on"


def test_death_frees_a_sender_that_is_held_back(wire):
    conn, child = wire.spawn(linger, max_queued_bytes="64k")
    with pytest.raises(TimeoutError):
        while True:
            conn.send(bytes(5000), timeout=0.01)
    blocked = in_thread(conn.send, bytes(5000))
    with within(1):
        child.signal(signal.SIGKILL)
        assert isinstance(blocked.exception(PATIENCE), pinwire.PeerLostError)


def test_an_offer_dies_with_its_sender(wire):
    def offer(conn):
        conn.isend(pattern(MIB))
        conn.isend(pattern(MIB))
        conn.send("small")
        linger()

    conn, child = wire.spawn(offer)
    claimed = conn.probe(claim=True, timeout=PATIENCE)
    assert eventually(lambda: conn.probe(1) is None and conn.stats()["queued"] == 2)
    child.kill()
    with pytest.raises(pinwire.PeerLostError):
        claimed.recv()
    assert conn.recv() == "small"
    with pytest.raises(pinwire.PeerLostError):
        conn.recv()


def test_a_peer_that_execs_is_lost(wire):
    def replace(conn):
        conn.recv()
        os.execv(sys.executable, [sys.executable, "-Sc", "import time; time.sleep(60)"])

    conn, _ = wire.spawn(replace)
    conn.send("now")
    with pytest.raises(pinwire.PeerLostError):
        conn.recv(timeout=PATIENCE)


def test_a_stopped_peer_is_not_dead(wire):
    ready = Flag()

    def echo(conn):
        ready.set()
        conn.send(conn.recv())

    conn, child = wire.spawn(echo, peer_timeout=0.1)
    ready.wait()
    child.stop()
    request = conn.isend(pattern(MIB))
    with pytest.raises(TimeoutError):
        conn.recv(timeout=0.4)
    assert not request.done()
    child.resume()
    assert same(conn.recv(), pattern(MIB))
    child.finish()
