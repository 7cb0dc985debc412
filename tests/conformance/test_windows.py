"""Windows on every transport: the right rows, and no write after the end."""

import numpy as np
import pytest
from support.peers import PATIENCE, eventually, in_thread
from support.stage import Flag, same, shared, within
from support.windows import ROW, blocks, every_verb, opened, shuffled, spawn_owner, stays_blank

import pinwire


def test_scattered_rows_move_both_ways(wire):
    pools = [np.stack([blocks(200, seed), blocks(200, seed + 2)]) for seed in (0, 1)]
    _, remote = opened(wire.pair(), pools, axis=1)
    assert (remote.shape, remote.dtype, remote.writable) == ((2, 200, ROW), np.uint8, True)
    for count in 0, 1, 90:
        rows, local_rows = shuffled(200, count)[:count], shuffled(100)[:count]
        local = [np.zeros((2, 100, ROW), np.uint8) for _ in pools]
        status = remote.read(local, rows, local_rows, timeout=PATIENCE)
        assert (status.tag, status.nbytes, status.value) == (0, 4 * count * ROW, None)
        expected = [pool.copy() for pool in pools]
        for got, pool in zip(local, expected, strict=True):
            assert same(got[:, local_rows], pool[:, rows])
            assert not np.delete(got, local_rows, 1).any()
            pool[:, rows[::-1]] = got[:, local_rows]
        assert remote.write(local, rows[::-1], local_rows, timeout=PATIENCE).nbytes == status.nbytes
        assert all(map(same, pools, expected))


def test_closed_and_foreign_keys_open_nothing(wire):
    ends, array = wire.pair(), np.zeros((100, ROW), np.uint8)
    window, remote = opened(ends, array)
    window.close()
    successor, again = opened(ends, array)
    for move in remote.read, remote.write:
        for count in 1, 100:
            with pytest.raises(pinwire.RevokedError):
                move(blocks(count), slice(count), timeout=PATIENCE)
    for conn, key in (ends[1], window.key), (ends[0], successor.key):
        with pytest.raises(pinwire.RevokedError):
            conn.open_window(key)
    assert not array.any()
    again.write(blocks(100), timeout=PATIENCE)
    assert same(array, blocks(100))


@pytest.mark.parametrize("ending", ["window", "connection"])
def test_a_writer_stopped_at_closing_writes_nothing_when_it_resumes(wire, ending):
    array, resumed = np.zeros((1000, ROW), np.uint8), Flag()

    def write(conn):
        remote, source, rows = conn.open_window(conn.recv()), blocks(1000), shuffled(1000)
        with pytest.raises((pinwire.RevokedError, pinwire.PeerClosedError, pinwire.PeerLostError)):
            while True:
                remote.write(source, rows)
        resumed.set()

    conn, child = wire.spawn(write)
    window = conn.expose(array, writable=True)
    conn.send(window.key)
    assert eventually(array[:, 0].any)
    child.stop()
    window.close() if ending == "window" else conn._abort()
    assert stays_blank(array, lambda: (child.resume(), resumed.wait()))


def test_nothing_lands_after_a_timeout_when_the_owner_resumes(wire):
    array = shared(200 * ROW).reshape(200, ROW)
    array[:] = blocks(200)
    _, remote, child = spawn_owner(wire, array)
    local = np.zeros_like(array)
    child.stop()
    for move in remote.read, remote.write:
        with pytest.raises(TimeoutError, match="owner did not finish"):
            move(local, timeout=0.005)
    child.resume()
    status = remote.read(fresh := np.zeros_like(array), timeout=PATIENCE)
    assert status.nbytes and same(fresh, blocks(200)) and not local.any()


@every_verb
def test_an_owner_that_dies_halfway_is_lost(wire, verb):
    _, remote, child = spawn_owner(wire, blocks(500))
    local, rows, begun = blocks(500, 1), shuffled(500), Flag()

    def move():
        while True:
            getattr(remote, verb)(local, rows)
            begun.set()

    moving = in_thread(move)
    begun.wait()
    child.kill()
    with within(1), pytest.raises(pinwire.PeerLostError):
        moving.result(PATIENCE)
    assert stays_blank(local)


def test_a_read_in_flight_ends_when_the_owner_starts_closing(wire):
    owner, reader = ends = wire.pair()
    _, remote = opened(ends, blocks(500))
    local = blocks(500, 1)
    owner.isend(blocks(500, 2))
    requests = [remote.iread(local) for _ in range(100)]
    closing = in_thread(owner.close)
    with pytest.raises(pinwire.PeerClosedError):
        pinwire.wait_all(requests, 5)
        while True:
            remote.read(local, timeout=5)
    with pytest.raises(pinwire.PeerClosedError):
        remote.iread(local).wait(0)
    assert same(reader.recv(timeout=PATIENCE), blocks(500, 2))
    closing.result(PATIENCE)
