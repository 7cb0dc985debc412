"""Promise 4: timeouts and Ctrl-C end any wait, lose no message, and leave buffers alone."""

import signal
import time
from contextlib import suppress

import numpy as np
import pytest
from support import sanitizer
from support.peers import PATIENCE, eventually
from support.stage import MIB, Flag, is_asleep, linger, pattern, same, within

import pinwire


def test_timeouts_end_every_wait_on_a_stopped_peer(wire):
    conn, child = wire.spawn(linger)
    child.stop()
    large = pattern(MIB)
    for wait in [
        conn.recv,
        lambda timeout: conn.recv_into(large, timeout=timeout),
        lambda timeout: conn.send(large, timeout=timeout),
        lambda timeout: conn.send(1, sync=True, timeout=timeout),
        lambda timeout: conn.call("name", timeout=timeout),
        conn.irecv().wait,
        lambda timeout: pinwire.wait_all([conn.isend(large)], timeout),
        conn.close,
    ]:
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            wait(timeout=0.02)
        assert 0.02 <= time.monotonic() - start < 1


def test_a_timeout_holds_under_a_flood_of_other_tags(wire):
    def flood(conn):
        while True:
            conn.send(b"x", 1)

    conn, _ = wire.spawn(flood)
    conn.recv(1)
    with within(1):
        with pytest.raises(TimeoutError):
            conn.recv(2, timeout=0.03)
        assert conn.probe(2, timeout=0.03) is None


@pytest.mark.parametrize("stop_the_sender", [False, True])
def test_a_half_filled_receive_loses_nothing_and_gets_no_late_write(wire, stop_the_sender):
    source = pattern(32 * MIB)

    def produce(conn):
        while True:
            request = conn.isend(source)
            conn.send("behind it")
            request.wait()

    conn, child = wire.spawn(produce)
    target = np.zeros_like(source)
    while True:
        assert conn.poll(PATIENCE)
        request = conn.irecv_into(target)
        while not target[0]:
            time.sleep(0.0001)
        if stop_the_sender:
            child.stop()
        withdrawn = request.cancel()
        target[:] = 0
        child.resume()
        if withdrawn:
            break
        assert conn.recv() == "behind it"
    assert same(conn.recv(), source)
    assert conn.recv() == "behind it"
    assert not target.any()


def test_receives_that_time_out_at_any_point_lose_nothing(wire):
    sizes = [8, 60_000, 8 * MIB] * 4

    def produce(conn):
        for seed, size in enumerate(sizes):
            conn.send(pattern(size, seed))

    conn, child = wire.spawn(produce)
    for seed, size in enumerate(sizes):
        timeout, array = 1e-6, None
        while array is None:
            with suppress(TimeoutError):
                array = conn.recv(timeout=timeout)
            timeout *= 2
        assert same(array, pattern(size, seed))
    child.finish()


def test_close_leaves_a_half_filled_target_alone(wire):
    def produce(conn):
        with suppress(pinwire.PeerClosedError):
            conn.send(pattern(32 * MIB))

    conn, child = wire.spawn(produce)
    target = np.zeros(32 * MIB, np.uint8)
    conn.irecv_into(target)
    while not target[0]:
        time.sleep(0.0001)
    child.stop()
    conn.close()
    target[:] = 0
    child.resume()
    child.finish()
    assert not target.any()


def test_an_exception_from_a_signal_handler_loses_no_message(wire):
    sizes = [8, 3000, 60_000, 300_000] * 100

    class Alarm(Exception):
        pass

    def consume(conn):
        received, raised, in_a_row, armed = [], 0, 0, False

        def ring(*_):
            nonlocal armed
            if armed:
                armed = False
                raise Alarm

        def ring_every(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds, seconds)

        signal.signal(signal.SIGALRM, ring)
        ring_every(0.0002)
        conn.send("ready")
        while len(received) < len(sizes):
            try:
                armed = True
                # No bytecode runs between the receive and the keeping of its result.
                received.extend(map(conn.recv, [0]))
                armed = False
                if in_a_row > 10:
                    ring_every(0.0002)
                in_a_row = 0
            except Alarm:
                raised, in_a_row = raised + 1, in_a_row + 1
                if in_a_row > 10:  # a slow machine cannot end a large receive between two signals
                    ring_every(0.0002 * 1.5 ** (in_a_row - 10))
        ring_every(0)
        assert raised
        assert all(same(got, pattern(sizes[n], n)) for n, got in enumerate(received))

    conn, child = wire.spawn(consume)
    conn.recv()
    for seed, size in enumerate(sizes):
        conn.send(pattern(size, seed), timeout=PATIENCE)
    conn.close()
    child.finish()


def fill_the_queue(conn):
    with suppress(TimeoutError):
        while True:
            conn.send(bytes(5000), 9, timeout=0.01)
    return lambda: conn.send(bytes(5000))


BLOCKING_CALLS = {
    "recv": lambda conn: conn.recv,
    "large send": lambda conn: lambda: conn.send(pattern(MIB)),
    "send to a full queue": fill_the_queue,
    "request": lambda conn: conn.irecv(8).wait,
    "wait": lambda conn: lambda: pinwire.wait([conn]),
    "call": lambda conn: lambda: conn.call("name"),
}


def interrupt(child, blocked, interrupted):
    """Returns how long the child took to get its KeyboardInterrupt."""
    blocked.wait()
    assert eventually(lambda: is_asleep(child.pid))
    start = time.monotonic()
    child.signal(signal.SIGINT)
    return interrupted.wait() - start


def expect_interrupt(call, blocked, interrupted):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        blocked.set()
        call()
    interrupted.set()


def assert_prompt(attempt):
    """The best of three, since a busy machine can delay any one."""
    assert any(attempt() < 0.2 * sanitizer.SLOWDOWN for _ in range(3))


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_ctrl_c_ends_a_wait_and_the_connection_goes_on(wire, name):
    def wait(conn, *flags):
        expect_interrupt(BLOCKING_CALLS[name](conn), *flags)
        conn.send(conn.recv())

    def attempt():
        flags = Flag(), Flag()
        conn, child = wire.spawn(wait, *flags, max_queued_bytes="64k")
        delay = interrupt(child, *flags)
        conn.send("still here")
        assert conn.recv(0) == "still here"
        child.finish()
        return delay

    assert_prompt(attempt)


def test_ctrl_c_in_close_leaves_it_closed_and_the_peer_knows_data_is_missing(wire):
    def close(conn, *flags):
        conn.isend(pattern(MIB))
        expect_interrupt(conn.close, *flags)
        assert conn.closed

    def attempt():
        flags = Flag(), Flag()
        conn, child = wire.spawn(close, *flags)
        delay = interrupt(child, *flags)
        child.finish()
        with pytest.raises(pinwire.PeerLostError):
            conn.recv()
        return delay

    assert_prompt(attempt)


@pytest.mark.parametrize("call", ["connect", "accept"])
def test_ctrl_c_ends_connect_and_accept(wire, call):
    def wait(*flags):
        with wire.listen() as closed:
            address = closed.address
        listener = wire.listen()
        calls = {"accept": listener.accept, "connect": lambda: pinwire.connect(address, **options)}
        expect_interrupt(calls[call], *flags)
        with pinwire.connect(listener.address, **options) as near, listener.accept() as far:
            near.send(1)
            assert far.recv() == 1

    def attempt():
        flags = Flag(), Flag()
        child = wire.fork(wait, *flags)
        delay = interrupt(child, *flags)
        child.finish()
        return delay

    options = wire.options
    assert_prompt(attempt)


def test_a_signal_handler_may_use_and_close_the_connection_that_it_interrupts(wire):
    def wait(conn):
        def say_goodbye(*_):
            conn.send("goodbye")
            conn.close()

        signal.signal(signal.SIGTERM, say_goodbye)
        with pytest.raises(pinwire.ClosedError):
            blocked.set()
            conn.recv()

    blocked = Flag()
    conn, child = wire.spawn(wait)
    blocked.wait()
    assert eventually(lambda: is_asleep(child.pid))
    child.signal(signal.SIGTERM)
    assert list(conn) == ["goodbye"]
    child.finish()
