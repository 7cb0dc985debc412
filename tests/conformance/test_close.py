"""What closing means to each side."""

import itertools
import sys
import time
from contextlib import suppress

import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE, in_thread

import pinwire


@every_size
def test_close_finishes_the_sends_that_were_posted(wire, size):
    def post_and_close(conn):
        for seed in range(20):
            conn.isend(noise(size, seed))

    conn, child = wire.spawn(post_and_close)
    got = list(conn)
    assert len(got) == 20
    assert all(same(array, noise(size, seed)) for seed, array in enumerate(got))
    child.finish()


def test_the_peer_gets_peer_closed_after_the_last_message(wire):
    a, b = wire.pair()
    unmatched = b.irecv(9)
    for tag in range(20):  # more than a ring holds
        a.send(noise(MEDIUM, tag), 100 + tag)
    a.close()
    with pytest.raises(pinwire.PeerClosedError):
        unmatched.wait(PATIENCE)
    with pytest.raises(pinwire.PeerClosedError):
        b.send(b"too late")
    assert all(same(b.recv(100 + tag), noise(MEDIUM, tag)) for tag in reversed(range(20)))
    for _ in range(2):
        with pytest.raises(pinwire.PeerClosedError):
            b.recv()
    assert (a.closed, b.closed) == (True, False)


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_close_that_times_out_is_not_the_end_of_the_data(wire, timeout):
    a, b = wire.pair()
    a.send(b"first")
    assert b.poll(PATIENCE)
    send = a.isend(noise(LARGE))
    with pytest.raises(TimeoutError):
        a.close(timeout)
    assert a.closed
    with pytest.raises(pinwire.ClosedError):
        send.wait()
    assert b.recv() == b"first"
    with pytest.raises(pinwire.PeerLostError):
        b.recv()


def test_pending_receives_raise_closed(wire):
    _, b = wire.pair()
    requests = [b.irecv(), b.irecv_into(bytearray(1), 3)]
    blocked = [in_thread(b.recv), in_thread(b.probe, timeout=None), in_thread(b.poll, None)]
    time.sleep(0.01)
    b.close()
    for request in requests:
        with pytest.raises(pinwire.ClosedError):
            request.wait(0)
    assert all(isinstance(call.exception(PATIENCE), pinwire.ClosedError) for call in blocked)


def test_a_closed_connection_refuses_every_call_but_close(wire):
    a, b = wire.pair()
    done = b.irecv()
    a.send(b"received", sync=True)
    a.send(b"unread")
    assert b.poll(PATIENCE)
    b.close()
    b.close()
    for call in (b.recv, b.irecv, b.probe, b.poll, b.__next__):
        with pytest.raises(pinwire.ClosedError):
            call()
    for call in (b.send, b.isend, b.recv_into, b.irecv_into):
        with pytest.raises(pinwire.ClosedError):
            call(bytearray(6))
    assert done.wait() == b"received"
    assert b.transport == wire.transport


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_waiting_send_fails_when_its_receiver_closes(wire, size):
    a, b = wire.pair()
    sending = in_thread(a.send, noise(size), sync=True)
    assert b.probe(timeout=PATIENCE)
    b.close()
    assert isinstance(sending.exception(PATIENCE), pinwire.PeerClosedError)


def test_two_sides_that_close_with_sends_posted_do_not_wait_for_each_other(wire):
    a, b = wire.pair()
    sends = [conn.isend(noise(LARGE)) for conn in (a, b)]
    for closing in [in_thread(conn.close, None) for conn in (a, b)]:
        closing.result(PATIENCE)
    for send in sends:
        with pytest.raises(pinwire.PeerClosedError):
            send.wait(0)


def test_leaving_by_an_exception_gives_the_peer_peer_lost(wire):
    a, b = wire.pair()
    with pytest.raises(KeyError), a:
        a.send(b"finished")
        assert b.poll(PATIENCE)
        a.isend(noise(LARGE))
        raise KeyError
    assert a.closed
    got = []
    with pytest.raises(pinwire.PeerLostError):
        got.extend(b)
    assert got == [b"finished"]


@pytest.mark.parametrize("step", range(1, 8))
def test_a_close_that_ctrl_c_ends_at_any_step_can_be_repeated(wire, step):
    def interrupt(frame, event, _):
        if next(events) == step:
            raise KeyboardInterrupt
        return interrupt

    near, far = wire.pair()
    events = itertools.count(1)
    with suppress(KeyboardInterrupt):
        sys.settrace(interrupt)
        try:
            near.close()
        finally:
            sys.settrace(None)
    near.close()
    assert far.poll(5)
