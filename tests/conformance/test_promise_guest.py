"""Promises 6 to 8: idle costs nothing, nothing is left behind, and a good guest."""

import os
import signal
import statistics
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import leaks, sanitizer
from support.peers import PATIENCE, eventually, fork_in_c, in_thread
from support.stage import MIB, Flag, allocated_bytes, linger, pattern, private_bytes, same, within

import pinwire


def test_idle_waits_and_pending_requests_take_under_one_percent_of_a_core(wire):
    def idle():
        near, far = wire.pair()
        other, _peer = wire.pair()
        near.isend(pattern(MIB))
        far.recv()
        near.irecv(1)
        near.isend(pattern(MIB), 2)
        bereft, child = wire.spawn(linger)
        bereft.irecv()
        child.kill()
        in_thread(far.recv, 3)
        in_thread(pinwire.wait, [other, wire.listen()])

        def load():
            start = time.process_time()
            time.sleep(0.3)
            return (time.process_time() - start) / 0.3

        load()  # the threads above are still starting
        assert statistics.median(load() for _ in range(3)) < 0.01 * sanitizer.EMULATION
        os._exit(0)

    wire.fork(idle).finish()


def test_holdings_do_not_grow_with_the_number_of_messages(wire):
    def measure():
        near, far = wire.pair()
        arrays = [pattern(8), pattern(20_000), pattern(300_000), {"a": pattern(9), "b": "text"}]

        memory = allocated_bytes if wire.transport == "fabric" else private_bytes

        def exchange(rounds):
            for message in arrays * rounds:
                near.isend(message)
                far.recv()
                far.irecv().cancel()
                near.isend(message, sync=True).cancel()
            mappings = Path("/proc/self/maps").read_text().splitlines()
            if sanitizer.ACTIVE:  # it keeps a nameless mapping for each large block, even if freed
                mappings = [line for line in mappings if "/" in line]
            return leaks.descriptors(), len(mappings), memory()

        # A leak shows in every round. The ports for reads may be open at one count and not at
        # another, and on ofi_rxm the two of them take 50 MB.
        after = exchange(100)
        for _ in range(3 if wire.transport == "fabric" else 1):
            before, after = after, exchange(600)
            if (
                after[0] == before[0]
                and after[1] <= before[1] + 8
                and after[2] <= before[2] + 2 * MIB
            ):
                return
        pytest.fail(f"from {before} to {after}")

    wire.fork(measure).finish()


def test_finished_calls_let_go_of_their_arrays(wire):
    near, far = wire.pair()
    source, target = pattern(MIB).copy(), np.zeros(MIB, np.uint8)
    references = [weakref.ref(source), weakref.ref(target)]
    request = near.isend(source)
    far.recv_into(target)
    request.wait()
    with pytest.raises(TimeoutError):
        near.send(source, timeout=0)
    with pytest.raises(TimeoutError):
        far.recv_into(target, timeout=0)
    del source, target
    assert [reference() is None for reference in references] == [True, True]


def test_a_large_copy_lets_other_threads_run(wire):
    def copy():
        near, far = wire.pair()
        source = pattern(32 * MIB)
        seen = threading.Event()

        def look():
            while not (target[0] and not target[-1]):
                time.sleep(0.0001)
            seen.set()

        target = np.zeros_like(source)
        sys.setswitchinterval(1000)  # only a deliberate release lets the other thread in
        in_thread(look)
        for _ in range(50):
            near.isend(source)
            far.recv_into(target)
            if seen.is_set():
                return
            target = np.zeros_like(source)
        pytest.fail("no other thread ran during a copy")

    wire.fork(copy).finish()


def test_many_threads_share_both_ends(wire):
    near, far = wire.pair()
    sizes = [8, 3000, 60_000, 200_000] * 15

    def send(conn, tag):
        for number, size in enumerate(sizes):
            conn.send(np.full(size, tag + number, np.uint8), tag)

    def receive(conn, tag):
        for number, size in enumerate(sizes):
            assert same(conn.recv(tag), np.full(size, tag + number, np.uint8))

    jobs = [(job, conn, tag) for job in (send, receive) for conn in (near, far) for tag in range(3)]
    for future in [in_thread(*job) for job in jobs]:
        future.result(PATIENCE)


def test_closing_under_other_threads_gives_them_closed_error(wire):
    def repeat(call, *args):
        while True:
            call(*args)

    for delay in (0, 0.001, 0.01):
        near, far = wire.pair()
        ours = [
            in_thread(repeat, near.recv),
            in_thread(repeat, near.send, pattern(200_000)),
            in_thread(repeat, pinwire.wait, [near]),
        ]
        theirs = [in_thread(repeat, far.recv), in_thread(repeat, far.send, pattern(200_000))]
        time.sleep(delay)
        near.close()
        assert {type(job.exception(PATIENCE)) for job in ours} == {pinwire.ClosedError}
        assert {type(job.exception(PATIENCE)) for job in theirs} == {pinwire.PeerClosedError}


def test_a_forked_child_gets_closed_error_and_disturbs_nothing(wire):
    near, far = wire.pair()
    listener = wire.listen()
    far.send("claimed")
    far.send("queued")
    claimed, request = near.probe(claim=True, timeout=PATIENCE), near.irecv(5)

    def meddle():
        for call in [
            near.recv,
            near.poll,
            near.probe,
            near.irecv,
            lambda: near.send(1),
            lambda: near.call("name"),
            lambda: pinwire.wait([near]),
            lambda: pinwire.wait([request]),
            request.wait,
            request.cancel,
            claimed.recv,
            claimed.discard,
            listener.accept,
        ]:
            with pytest.raises(pinwire.ClosedError):
                call()
        assert near.closed
        near.close()
        listener.close()

    wire.fork(meddle).finish()
    far.send("posted", 5)
    assert [claimed.recv(), near.recv(), request.wait()] == ["claimed", "queued", "posted"]
    near.send("back")
    assert far.recv() == "back"
    wire.own(pinwire.connect(listener.address, **wire.options))
    wire.own(listener.accept(PATIENCE))


@pytest.mark.parametrize("fork", [os.fork, fork_in_c], ids=["python", "c"])
def test_a_forked_child_does_not_hide_its_parents_death(wire, fork):
    may_exit = Flag()

    def parent(conn):
        if fork() == 0:
            eventually(may_exit.is_set)
            os._exit(0)
        conn.send("forked")
        linger()

    conn, child = wire.spawn(parent)
    try:
        conn.recv()
        with within(1), pytest.raises(pinwire.PeerLostError):
            child.signal(signal.SIGKILL)
            conn.recv(timeout=5)
    finally:
        may_exit.set()


def test_forking_in_mid_transfer_harms_neither_process(wire):
    near, far = wire.pair()
    source = pattern(MIB)

    def traffic():
        while not done.is_set():
            near.isend(source)
            assert same(far.recv(), source)

    def start_afresh():
        first, second = wire.pair()
        first.isend(source)
        assert same(second.recv(), source)

    done = threading.Event()
    job = in_thread(traffic)
    try:
        for _ in range(4):
            wire.fork(start_afresh).finish()
    finally:
        done.set()
    job.result(PATIENCE)
