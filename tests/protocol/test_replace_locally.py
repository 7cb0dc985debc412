"""What `replace=True` promises within one host, and `writable=True`."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from support.arenas import filled
from support.payloads import every_size, noise, same
from support.peers import PATIENCE, Wire, eventually

import pinwire


@every_size
@pytest.mark.parametrize("first_call", ["recv", "probe"])
def test_the_first_receive_looks_past_what_the_lane_still_holds(wire, size, first_call):
    def read(conn):
        os.kill(os.getpid(), signal.SIGSTOP)
        source = conn if first_call == "recv" else conn.probe(claim=True)
        assert same(source.recv(), noise(size, 19))

    conn, child = wire.spawn(read)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    for number in range(20):
        conn.send(noise(size, number), replace=True)
    child.resume()
    child.finish()


def test_a_receive_looks_past_what_the_socket_still_holds(cleanup):
    a, b = Wire(cleanup, "socket").pair()
    with pytest.raises(TimeoutError):
        b.recv(timeout=0.001)  # the progress thread now leaves the socket alone for a while
    for number in range(5):
        a.send(number, replace=True)
    assert b.recv() == 4


def test_a_small_message_outlives_its_killed_sender(wire):
    def send(conn):
        for number in range(100):
            conn.send(number, replace=True)
        os.kill(os.getpid(), signal.SIGKILL)

    conn, child = wire.spawn(send)
    child.finish(-signal.SIGKILL)
    assert conn.recv() == 99


def test_a_view_in_use_is_never_given_back(wire):
    a, b = wire.pair()
    pool, kept = pinwire.Pool(5000, "uint8", 12), []
    for number in range(200):
        frame = pool.get(PATIENCE)
        frame[:] = number
        assert a.isend({"frame": frame}, copy=False, replace=True).status.path == "view"
        if number % 25 == 24:
            kept.append(b.recv(timeout=PATIENCE)["frame"])
    assert [set(view) for view in kept] == [{number} for number in range(24, 200, 25)]
    del frame, kept
    assert len([pool.get(PATIENCE) for _ in range(12)]) == 12


def test_an_idle_reader_gives_the_replaced_array_back(wire):
    a, b = wire.pair()
    pool = pinwire.Pool(5000, "uint8", 2)
    for _ in range(20):
        a.send(pool.get(PATIENCE), copy=False, replace=True)
        assert eventually(lambda: not a.pending())
    assert eventually(lambda: b.stats()["queued"] == 1)


def use_up_address_space():
    """Leaves too little to map an arena. Returns the limits as they were."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (3 << 20), limits[1]))
    return limits


def test_a_reader_that_cannot_map_gets_a_copy_and_gives_every_array_back(wire):
    def read(conn):
        use_up_address_space()
        os.kill(os.getpid(), signal.SIGSTOP)
        conn.send(set(conn.recv()) == {9} and not conn.stats()["ipc_cache"]["entries"])
        conn.recv(1)

    conn, child = wire.spawn(read)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    pool = pinwire.Pool(100, "uint8", 3)
    for number in range(10):
        frame = pool.get(PATIENCE)
        frame[:] = number
        conn.send(frame, copy=False, replace=True)
    del frame
    child.resume()
    assert conn.recv(timeout=PATIENCE)
    assert len([pool.get(PATIENCE / 3) for _ in range(3)]) == 3
    conn.send(None, 1)
    child.finish()


def test_a_reader_that_cannot_map_gets_no_copy_of_a_writable_array(wire):
    def read(conn):
        limits = use_up_address_space()
        conn.send("ready")
        with pytest.raises(MemoryError, match="cannot map"):
            conn.recv()
        resource.setrlimit(resource.RLIMIT_AS, limits)
        conn.recv()[:] = 5

    conn, child = wire.spawn(read)
    conn.recv(timeout=PATIENCE)
    conn.send(shared := filled(4, 0), copy=False, writable=True)
    child.finish()
    assert shared.tolist() == [5] * 4


def test_a_tensor_may_be_freed_once_it_has_been_sent(wire):
    import torch

    a, b = wire.pair()
    tensor = torch.ones(100_000)
    a.send(tensor, replace=True)
    tensor.untyped_storage().resize_(0)
    assert b.recv(timeout=PATIENCE).sum() == 100_000


def test_the_last_message_arrives_at_close_even_if_strict_forbids_its_path(wire):
    a, b = wire.pair(cma="get", strict=True, faults="cma_err=1:1")
    a.send(noise(700_000), replace=True)
    a.close(PATIENCE)
    assert same(b.recv(), noise(700_000))


def test_replace_refuses_sync(wire):
    a, b = wire.pair()
    for send in a.send, a.isend:
        with pytest.raises(ValueError, match="sync=True"):
            send(1, replace=True, sync=True)
    assert not b.poll()


def test_writes_to_a_writable_view_reach_the_sender(wire):
    def actor(conn):
        message = conn.recv()
        message["buffer"][1::2] = 7
        message["private"][:] = 7
        assert not conn.recv().flags.writeable

    conn, child = wire.spawn(actor)
    buffer, private = filled(8, 0), np.zeros(2)
    conn.send({"buffer": buffer[::2], "private": private}, copy=False, writable=True)
    conn.send(buffer, copy=False)
    child.finish()
    assert (buffer.tolist(), private.any()) == ([0, 0, 7, 0, 0, 0, 7, 0], False)


def test_an_array_that_the_sender_may_not_write_to_stays_read_only(wire):
    a, b = wire.pair()
    buffer, frozen = filled(8, 0), filled(8, 1).view()
    frozen.flags.writeable = False
    for source in frozen, np.broadcast_to(buffer, (2, 8)), memoryview(buffer).toreadonly():
        a.send(source, copy=False, writable=True)
        assert not b.recv().flags.writeable
        a.send([source, buffer[1:]], copy=False, writable=True)
        assert [view.flags.writeable for view in b.recv()] == [False, True]


def test_writable_refuses_whatever_would_be_a_copy(wire, cleanup):
    (a, b), (remote, _) = wire.pair(), Wire(cleanup, "socket").pair()
    with pytest.raises(ValueError, match="needs copy=False"):
        a.send(filled(8, 0), writable=True)
    with pytest.raises(ValueError, match=r"pinwire\.empty"):
        a.isend(np.zeros(8), copy=False, writable=True)
    with pytest.raises(pinwire.UnavailableError, match="needs shared memory"):
        remote.send(filled(8, 0), copy=False, writable=True)
    assert not b.poll()
