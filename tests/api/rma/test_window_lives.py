"""Windows beside a busy owner, under many requests, and when either side gives up or goes."""

import asyncio
import gc
import itertools
import os
import signal
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from support import seccomp
from support.loops import on_both_loops, started
from support.peers import PATIENCE, eventually, in_thread
from support.stage import (
    MIB,
    Flag,
    hold_gil,
    linger,
    private_bytes,
    same,
    shared,
    within,
)
from support.windows import (
    ROW,
    blocks,
    every_verb,
    in_memory,
    opened,
    shuffled,
    spawn_owner,
    stays_blank,
)

import pinwire
from pinwire._api.aio import connection
from pinwire._api.rma import windows

WRITEV, READV = "process_vm_writev", "process_vm_readv"


def visible(count):
    """Blank rows that the test can see in a child."""
    return shared(count * ROW).reshape(count, ROW)


def at_call(name, number, action):
    calls = itertools.count(1)
    seccomp.before_each(name, lambda: next(calls) == number and action())


def watched_owner(wire, array, cma, number, action):
    """It leaves the connection alone: the action needs the GIL while the channel is locked."""
    call = READV if cma == "get" else WRITEV
    return spawn_owner(wire, array, lambda: at_call(call, number, action), linger, cma=cma)


def stop():
    signal.raise_signal(signal.SIGSTOP)


def await_stop(child):
    stopped = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
    assert eventually(lambda: os.waitid(os.P_PID, child.pid, stopped))


@pytest.mark.parametrize("cma", ["get", "put", "off"])
@pytest.mark.parametrize("busy", ["gil", "recv", "asyncio"])
def test_the_owners_code_takes_no_part(wire, cleanup, busy, cma):
    gate, ready = os.pipe(), Flag()
    for fd in gate:
        cleanup.callback(os.close, fd)

    async def awaited(conn):
        await conn.irecv()

    def then(conn):
        ready.set()
        if busy == "gil":
            hold_gil(gate[0])
        elif busy == "recv":
            assert conn.recv() == "mine"
        else:
            asyncio.run(awaited(conn))

    far = {"spin": 5} if busy == "recv" else None
    conn, remote, child = spawn_owner(wire, blocks(300), then=then, cma=cma, far=far)
    ready.wait()
    for count in 1, 300:
        rows, local = shuffled(300)[:count], blocks(count, 2)
        remote.write(blocks(count, 1), rows, timeout=PATIENCE)
        remote.read(local, rows, timeout=PATIENCE)
        assert same(local, blocks(count, 1))
    os.write(gate[1], b"x")
    conn.send("mine")
    conn.close()
    child.finish()


@pytest.mark.parametrize("options", [{}, {"max_queued_bytes": "64k"}], ids=["roomy", "tight"])
def test_threads_keep_many_requests_in_flight_both_ways(wire, options):
    ends = wire.pair(**options)
    pools = [in_memory(blocks(800), kind) for kind in ("private", "shared")]
    remotes = [opened(ends, pools[0])[1], opened(ends[::-1], pools[1])[1]]

    def work(number):
        remote, rows = remotes[number % 2], shuffled(800).reshape(2, 400)[number // 2]
        cuts = [slice(*pair) for pair in itertools.pairwise([*range(40), 70, 150, 400])]
        for seed in range(5):
            source, back = blocks(400, 10 * number + seed), np.zeros((400, ROW), np.uint8)
            pinwire.wait_all([remote.iwrite(source, rows[cut], cut) for cut in cuts], PATIENCE)
            ends[number % 2].send(seed, number)
            pinwire.wait_all([remote.iread(back, rows[cut], cut) for cut in cuts], PATIENCE)
            assert same(back, source) and ends[1 - number % 2].recv(number) == seed

    for future in [in_thread(work, number) for number in range(4)]:
        future.result(PATIENCE)


def test_threads_that_close_one_window_spare_the_next(wire):
    ends, array = wire.pair(), np.arange(4)
    for _ in range(50):
        window = ends[0].expose(array)
        closers = [in_thread(window.close) for _ in range(3)]
        window.close()
        successor, remote = opened(ends, array)
        for closer in closers:
            closer.result(PATIENCE)
        assert remote.read(array.copy()).nbytes == array.nbytes
        successor.close()


@pytest.mark.parametrize("ending", ["window", "connection"])
def test_a_window_keeps_its_array_until_it_is_closed(wire, ending):
    ends, array = wire.pair(), np.zeros((100, ROW), np.uint8)
    alive = weakref.ref(array)
    window, remote = opened(ends, array)
    close = window.close if ending == "window" else ends[0].close
    del array, window
    gc.collect()
    remote.write(blocks(100))
    assert same(alive(), blocks(100))
    close()
    assert alive() is None
    successor = np.zeros((100, ROW), np.uint8)
    with pytest.raises(pinwire.RevokedError if ending == "window" else pinwire.PeerClosedError):
        remote.write(blocks(100))
    assert not successor.any()


def test_dropped_requests_carry_on(wire):
    pool, local = blocks(200), blocks(200, 1)
    _, remote = opened(wire.pair(), pool)
    remote.iread(local, slice(100))
    remote.iwrite(blocks(100, 2), slice(100, 200))
    assert eventually(lambda: same(local[:100], pool[:100]) and same(pool[100:], blocks(100, 2)))


@every_verb
def test_a_timeout_of_zero_suffices_for_an_owner_that_is_there(wire, verb):
    pool, local = blocks(4), blocks(4, 1)
    move, served = getattr(opened(wire.pair(), pool)[1], verb), 0
    for _ in range(20):
        time.sleep(0.001)
        try:
            served += move(local, timeout=0).nbytes == pool.nbytes
        except TimeoutError:
            continue
    assert served >= 10 and same(pool, local)


def test_a_read_that_timed_out_does_not_hold_up_closing(wire):
    conn, remote, child = spawn_owner(wire, np.zeros(200_000, np.uint8))
    child.stop()
    with pytest.raises(TimeoutError):
        remote.read(np.zeros(200_000, np.uint8), shuffled(200_000), timeout=0.01)
    conn.close(timeout=1)


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_writer_stopped_at_the_door_of_a_put(wire, ending):
    def write(conn):
        remote = conn.open_window(conn.recv())
        at_call(WRITEV, 2, stop)
        with pytest.raises(pinwire.RevokedError):
            remote.write(blocks(2000), shuffled(2000))

    conn, child = wire.spawn(write, cma="put")
    array = np.zeros((2000, ROW), np.uint8)
    window = conn.expose(array, writable=True)
    conn.send(window.key)
    await_stop(child)
    assert array.any() and not array.any(axis=1).all()
    if ending == "kill":
        child.kill()
        with pytest.raises(pinwire.PeerLostError):
            conn.recv(timeout=PATIENCE)
        assert stays_blank(array, window.close)
    else:
        window.close()
        assert stays_blank(array, lambda: (child.resume(), child.finish()))


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_reader_stopped_halfway(wire, ending):
    def read(conn):
        remote = conn.open_window(conn.recv())
        at_call(READV, 3, stop)
        with pytest.raises(pinwire.RevokedError):
            remote.read(blocks(2000), shuffled(2000))
        conn.send("usable")

    conn, child = wire.spawn(read, cma="get")
    window = conn.expose(blocks(2000))
    conn.send(window.key)
    await_stop(child)
    if ending == "kill":
        child.kill()
    with within(1):
        window.close()
    if ending == "close":
        child.resume()
        assert conn.recv(timeout=PATIENCE) == "usable"
        child.finish()


class InterruptError(BaseException):
    """Stands for KeyboardInterrupt, which would end the test run if it got out."""


def give_up(remote, verb, local, ending, halfway):
    """Starts a transfer, and ends it once `halfway()` has returned."""
    if ending == "cancel":
        request = getattr(remote, "i" + verb)(local)
        halfway()
        assert request.cancel()
        with pytest.raises(pinwire.CancelledError):
            request.wait()
        return

    def interrupt(*_):
        raise InterruptError

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(InterruptError):
            in_thread(lambda: (halfway(), os.kill(os.getpid(), signal.SIGINT)))
            getattr(remote, verb)(local, timeout=PATIENCE)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("ending", ["cancel", "ctrl-c"])
def test_a_read_given_up_halfway_is_safe_from_an_owner_that_resumes(wire, ending):
    _, remote, child = watched_owner(wire, blocks(2000), "put", 2, stop)
    local = np.zeros((2000, ROW), np.uint8)
    give_up(remote, "read", local, ending, lambda: await_stop(child))
    assert local.any()
    fresh = np.zeros_like(local)
    assert stays_blank(local, lambda: (child.resume(), remote.read(fresh, timeout=PATIENCE)))
    assert same(fresh, blocks(2000))


@pytest.mark.parametrize("ending", ["cancel", "ctrl-c"])
def test_a_write_given_up_halfway_waits_for_the_owners_step(wire, monkeypatch, ending):
    monkeypatch.setattr(windows, "FENCE_TIMEOUT", PATIENCE)
    array, in_step = visible(2000), Flag()

    _, remote, _ = watched_owner(wire, array, "get", 3, lambda: (in_step.set(), time.sleep(0.4)))
    source = blocks(2000)
    give_up(remote, "write", source, ending, in_step.wait)
    assert array.any() and not array[-1].any()
    assert stays_blank(array, lambda: remote.read(blocks(1), [0], timeout=PATIENCE))


def test_a_stopped_owner_finishes_one_step_of_a_cancelled_write_at_most(wire):
    array, source = visible(4000), blocks(4000)
    _, remote, child = watched_owner(wire, array, "get", 3, stop)
    give_up(remote, "write", source, "cancel", lambda: await_stop(child))
    array[:] = 0
    child.resume()
    remote.read(blocks(1), [0], timeout=PATIENCE)
    assert array.any(axis=1).sum() * ROW <= 2 * MIB


def test_a_forked_child_can_neither_use_nor_close_a_window(wire):
    ends, pool = wire.pair(), blocks(100)
    window, remote = opened(ends, pool)

    def child():
        for use in remote.read, remote.iwrite, ends[0].expose:
            with pytest.raises(pinwire.ClosedError):
                use(blocks(100))
        with pytest.raises(pinwire.ClosedError):
            ends[1].open_window(window.key)
        window.close()

    wire.fork(child).finish()
    remote.write(blocks(100, 1))
    assert same(pool, blocks(100, 1))


def test_nothing_grows_with_the_number_of_windows_or_requests(wire):
    ends, rows, local = wire.pair(), shuffled(5000), blocks(5000, size=16)

    def rounds():
        for kind in ["private", "shared"] * 60:
            window, remote = opened(ends, in_memory(local, kind))
            remote.read(local, rows, rows)
            remote.iwrite(local, rows, rows).wait(PATIENCE)
            remote.iread(local, rows, rows).cancel()
            window.close()
            with pytest.raises(pinwire.RevokedError):
                remote.read(local, rows, rows)
        return private_bytes()

    before = rounds()
    assert rounds() - before < 2 * MIB  # one lost index a round would be 4.8 MB
    tracemalloc.start()
    try:
        rounds()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 200_000
    finally:
        tracemalloc.stop()


@on_both_loops
async def test_awaited_reads_and_writes():
    first, second = pinwire.aio.pair()
    async with first as owner, second as peer:
        pool, local, rows = blocks(400), blocks(400, 1), shuffled(400)
        window = owner.expose(pool, writable=True)
        remote = peer.open_window(window.key)
        assert (remote.shape, remote.dtype, remote.writable) == (pool.shape, pool.dtype, True)
        parts = np.split(rows, [1, 10, 100])
        statuses = await asyncio.gather(*(remote.read(local, part, part) for part in parts))
        assert sum(status.nbytes for status in statuses) == pool.nbytes and same(local, pool)
        await remote.write(local, rows)
        assert same(pool[rows], local)
        assert (await remote.iread(local)).nbytes == pool.nbytes and same(local, pool)
        window.close()
        for move in remote.read, remote.write:
            with pytest.raises(pinwire.RevokedError):
                await move(local)


@every_verb
@on_both_loops
async def test_an_awaited_transfer_that_ends_early_moves_nothing(wire, verb):
    array, local = visible(100), blocks(100)
    _, blocking, child = spawn_owner(wire, array)
    move = getattr(connection.RemoteWindow(blocking), verb)
    child.stop()
    with pytest.raises(TimeoutError, match="owner did not finish"):
        await move(local, timeout=0.005)
    task = await started(move(local))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    child.resume()
    blocking.read(blocks(100), timeout=PATIENCE)
    assert not array.any() and same(local, blocks(100))
