"""`send(replace=True)`: the reader gets the newest message of a tag, and the sender never waits."""

import os
import signal
import weakref

import numpy as np
import pytest
from support.payloads import LARGE, TINY, every_size, noise, same
from support.peers import PATIENCE, eventually

import pinwire

MARK = 99


def flush(sender, receiver):
    """Returns once everything sent so far has reached the receiver."""
    sender.isend(None, MARK)
    receiver.recv(MARK, timeout=PATIENCE)


@every_size
def test_only_the_newest_of_each_tag_is_left_and_other_messages_stay(wire, size):
    a, b = wire.pair()
    frame = np.empty(size, np.uint8)
    a.send("plain", 1)
    for number in range(12):
        frame[:] = noise(size, number)
        assert a.isend(frame, 1 + number % 2, replace=True).done()
    frame[:] = 0
    flush(a, b)
    assert b.recv(1, timeout=PATIENCE) == "plain"
    assert same(b.recv(timeout=PATIENCE), noise(size, 10))
    assert b.recv_into(frame, timeout=PATIENCE).tag == 2 and same(frame, noise(size, 11))
    assert not b.poll() and eventually(lambda: not a.pending())


@every_size
def test_a_receive_that_was_posted_keeps_its_message(wire, size):
    a, b = wire.pair()
    first = b.irecv()
    a.send(noise(size, 1), replace=True)
    assert eventually(lambda: not a.pending())
    a.send(noise(size, 2), replace=True)
    assert same(first.wait(PATIENCE), noise(size, 1))
    assert same(b.recv(timeout=PATIENCE), noise(size, 2))


@every_size
def test_close_delivers_the_last_without_a_receive(wire, size):
    a, b = wire.pair()
    for number in range(3):
        a.send({"frame": noise(size, number)}, replace=True)
    a.close(PATIENCE / 3)
    assert pinwire.wait([b], PATIENCE, tag=MARK)  # the peer is gone
    (last,) = b
    assert same(last["frame"], noise(size, 2))


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_reader_that_races_the_sender_gets_whole_frames_in_order(wire, size):
    def film(conn):
        frame = np.empty(size, np.uint8)
        for number in range(1, 101):
            frame[:] = number
            conn.send(frame, replace=True)

    conn, child = wire.spawn(film)
    spans = [(frame.min(), frame.max()) for frame in conn]
    child.finish()
    assert all(low == high for low, high in spans) and spans[-1] == (100, 100)
    assert spans == sorted(set(spans))


def test_a_full_queue_does_not_hold_the_sender_back(wire):
    a, b = wire.pair(max_queued_bytes=4096)
    fillers = [a.isend(bytes(1000), 5) for _ in range(8)]
    for number in range(20):
        a.send([number, bytes(1000)], replace=True, timeout=0)
    flush(a, b)
    assert b.recv(0, timeout=PATIENCE)[0] == 19
    assert [b.recv(timeout=PATIENCE) for _ in fillers] == [bytes(1000)] * 8


def test_the_source_is_let_go_at_once(wire):
    a, _ = wire.pair()
    frame = np.ones(LARGE, np.uint8)
    gone = weakref.ref(frame)
    a.send({"frame": frame}, replace=True)
    del frame
    assert gone() is None


def test_a_closed_peer_is_an_error(wire):
    a, b = wire.pair()
    b.close()
    assert a.poll(PATIENCE)
    with pytest.raises(pinwire.PeerClosedError):
        a.send(noise(LARGE), replace=True)


@pytest.mark.parametrize("copy", [True, False])
def test_a_stopped_reader_costs_a_few_frames_and_then_gets_the_newest(wire, copy):
    def read(conn):
        os.kill(os.getpid(), signal.SIGSTOP)
        conn.recv(MARK)
        conn.send([set(conn.recv()[::1000]) == {200}, conn.poll()], sync=True)

    conn, child = wire.spawn(read)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    pool = pinwire.Pool(100_000, "uint8", 3)
    for number in range(1, 201):
        frame = pool.get(PATIENCE / 3)
        frame[:] = number
        conn.send(frame, copy=copy, replace=True)
        del frame
    assert wire.transport != "shm" or len(conn.pending()) == 1
    conn.isend(None, MARK)
    child.resume()
    assert conn.recv(timeout=PATIENCE) == [True, False]
    child.finish()
