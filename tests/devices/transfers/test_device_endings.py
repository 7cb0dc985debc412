"""Transfers that end early: cancelled, timed out, interrupted or mismatched. Also under asyncio."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import gear
from support.gear import (
    DEVICES,
    GPUS,
    GUARD,
    LARGE,
    SMALL,
    double,
    guarded,
    holds,
    meet,
    need,
    on_doubles,
    put,
    user_of,
)
from support.peers import PATIENCE, eventually, unique_address
from support.producers import Producer
from support.stage import MIB, Flag, pattern, within

import pinwire
from pinwire import aio

each_device = pytest.mark.parametrize("device", DEVICES[1:])


def is_stopped(pid):
    states = Path(f"/proc/{pid}/task").glob("*/stat")
    return all(state.read_text().rpartition(") ")[2][0] == "T" for state in states)


def interrupt_soon():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()


@each_device
def test_a_send_that_ends_early_is_never_delivered(duet, device):
    need(device)

    def sender(conn):
        source = put(pattern(LARGE), device)
        assert conn.isend(source).cancel()
        with pytest.raises(TimeoutError):
            conn.send(source, timeout=0.02)
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            conn.send(source)
        del source
        meet(conn)
        conn.send(put(pattern(LARGE, 1), device))

    def receiver(conn):
        meet(conn)
        assert holds(conn.recv(device=device), pattern(LARGE, 1))

    duet(sender, receiver)


@each_device
@pytest.mark.parametrize("into", [False, True])
def test_a_receive_that_ends_halfway_loses_no_message_and_gets_no_more(duet, device, into):
    need(device)
    origin = "cpu"  # which has to be streamed, so that a stopped sender holds the receive up

    def sender(conn):
        request = conn.isend(put(pattern(3 * MIB), origin))
        conn.send(os.getpid(), tag=1)
        request.wait(PATIENCE)

    def receiver(conn):
        pid, (target, is_exactly) = conn.recv(1), guarded(3 * MIB, device)
        os.kill(pid, signal.SIGSTOP)
        try:
            assert eventually(lambda: is_stopped(pid))
            request = conn.irecv_into(target) if into else conn.irecv(device=device)
            with pytest.raises(TimeoutError):
                request.wait(0.03)
            assert request.cancel()
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                conn.recv_into(target) if into else conn.recv(device=device)
        finally:
            os.kill(pid, signal.SIGCONT)
        before = gear.get(target)
        assert holds(conn.recv(device=device), pattern(3 * MIB))
        assert is_exactly(before)

    duet(sender, receiver)


@each_device
@pytest.mark.parametrize("size", [SMALL, 3 * MIB])
def test_cancelling_at_any_moment_loses_and_repeats_nothing(duet, device, size):
    need(device)

    def sender(conn):
        for seed in range(8):
            conn.send(put(pattern(size, seed), device))

    def receiver(conn):
        target = put(np.zeros(size, np.uint8), device)
        for seed in range(8):
            for attempt in range(1000):
                request = conn.irecv_into(target) if seed % 2 else conn.irecv(device=device)
                pinwire.wait([request], 2e-5 * attempt)
                if not request.cancel():
                    break
            assert holds(request.status.value, pattern(size, seed))

    duet(sender, receiver)


@each_device
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_finished_receive_that_is_abandoned_gives_its_message_back(duet, device, size):
    need(device)

    def receiver(conn):
        target = put(np.zeros(size, np.uint8), device)
        for request in (conn.irecv_into(target), conn.irecv(device=device)):
            assert request._finish_by(PATIENCE)
            request._abandon()  # as a cancelled task does
        assert [holds(conn.recv(device=device), pattern(size, seed)) for seed in (0, 1)] == [1, 1]

    duet(lambda conn: [conn.send(put(pattern(size, n), device)) for n in (0, 1)], receiver)


@on_doubles
@pytest.mark.parametrize("device", GPUS)
def test_a_stuck_stream_ends_by_timeout_or_ctrl_c(duet, device):
    def stuck(conn):
        user = user_of(device)
        address = user.allocate(LARGE)
        array = Producer(
            device, address, LARGE, pending=lambda s: user.fill_later(address, 1, 9, s)
        )
        double(device).set(stall=1)
        for call in (conn.send, conn.recv_into):
            with pytest.raises(TimeoutError, match="stream"), within(5):
                call(array, timeout=0.02)
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                call(array)
        double(device).set(stall=0)
        conn.recv_into(array, timeout=PATIENCE)
        assert user.read(address, LARGE) == pattern(LARGE).tobytes()
        array.shape = (9,)
        for _ in range(20):  # a stream that is about to finish is given a moment
            with suppress(TimeoutError):
                conn.send(array, timeout=0)
                break

    def other(conn):
        conn.send(pattern(LARGE))
        assert holds(conn.recv(), np.ones(9, np.uint8))

    duet(stuck, other)


@each_device
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_mismatch_leaves_the_target_and_holds_the_message(duet, device, size):
    need(device)

    def receiver(conn):
        target, is_exactly = guarded(size + 1, device)
        with pytest.raises(
            pinwire.MismatchError, match=f"{size}.*{size + 1}|{size + 1}.*{size}"
        ) as caught:
            conn.recv_into(target)
        assert is_exactly(np.full(size + 1, GUARD, np.uint8))
        assert holds(caught.value.value, pattern(size))

    duet(lambda conn: conn.send(put(pattern(size), device)), receiver)


@each_device
def test_a_mismatch_too_large_to_keep_reaches_the_sender(duet, device):
    need(device)

    def sender(conn):
        with pytest.raises(pinwire.MismatchError):
            conn.send(put(pattern(2 * MIB), device))

    def receiver(conn):
        with pytest.raises(pinwire.MismatchError) as caught:
            conn.recv_into(put(pattern(5), device))
        assert caught.value.value is None

    duet(sender, receiver, max_queued_bytes=MIB)


@each_device
def test_a_discarded_message_and_closing_with_requests_under_way(duet, device):
    need(device)
    closed = Flag()

    def sender(conn):
        source = put(pattern(LARGE), device)
        conn.send(source, timeout=PATIENCE)
        with pytest.raises(pinwire.PeerClosedError):
            conn.send(source, timeout=PATIENCE)
        closed.set()

    def receiver(conn):
        conn.probe(claim=True, timeout=PATIENCE).discard()
        request = conn.irecv_into(put(pattern(LARGE), device), 5)
        conn.close()
        with pytest.raises(pinwire.ClosedError):
            request.wait(0)
        closed.wait()

    duet(sender, receiver)


@each_device
def test_asyncio(start, device):
    need(device)
    address = unique_address()

    async def send():
        async with await aio.connect(address) as conn:
            await conn.recv()
            for size in (SMALL, LARGE) * 2:
                await conn.send(put(pattern(size), device))

    async def receive():
        with aio.listen(address) as listener:
            conn = await asyncio.wait_for(listener.accept(), PATIENCE)
        async with conn:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(conn.recv(device=device), 0.01)
            await conn.send(None)
            for size in (SMALL, LARGE):
                got = await conn.recv(device=device)
                assert (gear.where(got), holds(got, pattern(size))) == (device, True)
            for size in (SMALL, LARGE):
                target, is_exactly = guarded(size, device)
                await conn.recv_into(target)
                assert is_exactly(pattern(size))

    for child in [start(lambda side=side: asyncio.run(side())) for side in (receive, send)]:
        child.finish()


@each_device
def test_a_handler_takes_and_returns_device_arrays(duet, device):
    need(device)

    def caller(conn):
        for size in (SMALL, LARGE):
            got = conn.call("echo", put(pattern(size), device), timeout=PATIENCE)
            assert holds(got, pattern(size))
        meet(conn)

    def server(conn):
        conn.on("echo", lambda value: value)
        meet(conn)

    duet(caller, server)
