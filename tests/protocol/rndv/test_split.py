"""Both cores copying one message, when the sender does not do its share."""

import errno
import itertools
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
from support import seccomp
from support.peers import PATIENCE, eventually
from support.stage import MIB, Flag, pattern, same

import pinwire

SIZE, GUARD = 9 * MIB + 123, 4096
MESSAGES = 3  # in a new process `auto` splits all of these, unless they are strided
UNTIL_TRIED = 32


def sender(conn, action, sources, count=MESSAGES):
    """`action(number)` runs at the door of each process_vm_writev."""
    calls = itertools.count(1)
    seccomp.before_each("process_vm_writev", lambda: action(next(calls)))
    for number in range(count):
        conn.send(sources[number % 2])
    conn.recv()


def with_sender(wire, action, receive, sources=None, count=MESSAGES):
    sources = sources or [pattern(SIZE, seed) for seed in (0, 1)]

    def run():
        conn, child = wire.spawn(sender, action, sources, count)
        # Slow reads leave the sender time to start on its share.
        brake = seccomp.before_each("process_vm_readv", lambda: time.sleep(0.005), wire.fork)
        try:
            receive(conn, child, sources)
        finally:
            child.kill()
            brake.kill()

    wire.fork(run).finish()


def receive_all(conn, child, sources, count=MESSAGES, start=0):
    for number in range(start, count):
        source = sources[number % 2]
        buffer = np.zeros(source.size + 2 * GUARD, np.uint8)
        target = buffer[GUARD:-GUARD].reshape(source.shape)
        conn.recv_into(target, timeout=PATIENCE)
        assert same(target, source) and np.count_nonzero(buffer) == source.size


@pytest.mark.parametrize("layout", ["flat", "strided"])
def test_the_sender_writes_some_of_a_message(wire, layout):
    wrote = Flag()
    strided = [pattern(1200 * 6000, seed).reshape(1200, 6000)[::-1, :5001] for seed in (0, 1)]
    sources, count = (strided, UNTIL_TRIED) if layout == "strided" else (None, MESSAGES)
    with_sender(wire, lambda _: wrote.set(), partial(receive_all, count=count), sources, count)
    assert wrote.is_set()


@pytest.mark.parametrize("call", [1, 2], ids=["at once", "halfway"])
def test_the_receiver_reads_what_the_sender_may_not_write(wire, call):
    denied = Flag()

    def deny(number):
        if number == call:
            seccomp.deny(errno.EPERM, "process_vm_writev")
            denied.set()

    def receive(conn, child, sources):
        receive_all(conn, child, sources)
        assert conn.stats()["fallbacks"] == {}

    with_sender(wire, deny, receive)
    assert denied.is_set()


def test_a_sender_denied_from_the_start_costs_nothing(wire):
    def send(conn):
        seccomp.deny(errno.EPERM, "process_vm_writev")
        for number in range(UNTIL_TRIED):
            conn.send(sources[number % 2])

    def receive():
        conn, child = wire.spawn(send)
        receive_all(conn, child, sources, UNTIL_TRIED)
        assert conn.stats()["fallbacks"] == {}
        assert conn.stats()["received"]["paths"]["cma-get"]["messages"] >= 2
        child.finish()

    sources = [pattern(SIZE, seed) for seed in (0, 1)]
    wire.fork(receive).finish()


def test_the_receiver_takes_back_the_share_of_a_sender_that_stopped_earlier(wire):
    def send(conn):
        for number in range(MESSAGES):
            request = conn.isend(sources[number % 2])
            if number >= MESSAGES - 2:
                os.kill(os.getpid(), signal.SIGSTOP)
            request.wait(PATIENCE)

    def receive():
        conn, child = wire.spawn(send)
        receive_all(conn, child, sources, MESSAGES - 2)
        for number in range(MESSAGES - 2, MESSAGES):
            assert eventually(lambda: os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG))
            receive_all(conn, child, sources, number + 1, number)
            child.resume()
        child.finish()

    sources = [pattern(SIZE, seed) for seed in (0, 1)]
    wire.fork(receive).finish()


@pytest.mark.parametrize("ending", ["resumes", "dies"])
def test_a_sender_stopped_inside_its_share(wire, ending):
    def receive(conn, child, sources):
        target = np.zeros(SIZE, np.uint8)
        for number in range(MESSAGES):  # noqa: B007
            request = conn.irecv_into(target)
            assert eventually(lambda: stopped.is_set() or request.done())  # noqa: B023
            if stopped.is_set():
                break
        assert eventually(lambda: os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG))
        if ending == "dies":
            child.kill()
            with pytest.raises(pinwire.PeerLostError):
                request.wait(PATIENCE)
            return
        assert request.cancel()
        target[:] = 0
        child.resume()
        receive_all(conn, child, sources, start=number)
        assert not target.any()

    def stop(number):
        if number == 1:
            stopped.set()
            signal.raise_signal(signal.SIGSTOP)

    stopped = Flag()
    with_sender(wire, stop, receive)


def test_a_receiver_that_fails_halfway_starts_again_by_streaming(wire):
    wrote = Flag()

    def receive():
        sources = [pattern(SIZE, seed) for seed in (0, 1)]
        conn, child = wire.spawn(sender, lambda _: wrote.set(), sources)

        def deny():
            time.sleep(0.003)
            if wrote.is_set():
                seccomp.deny(errno.EPERM, "process_vm_readv")

        seccomp.before_each("process_vm_readv", deny)
        receive_all(conn, child, sources)
        assert list(conn.stats()["fallbacks"].values()) == [1]
        conn.send(None)
        child.finish()

    wire.fork(receive).finish()
