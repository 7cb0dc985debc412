"""Looking at messages, claiming them and throwing them away."""

import numpy as np
import pytest
from support.payloads import LARGE, every_size, noise, same
from support.peers import PATIENCE, in_thread

import pinwire


def claim(conn, tag=None):
    return conn.probe(tag, claim=True, timeout=PATIENCE)


def test_probe_and_poll_say_when_nothing_matches(wire):
    a, b = wire.pair()
    assert b.probe() is b.probe(claim=True) is b.probe(timeout=0.005) is None
    assert b.poll() is b.poll(0.005) is False
    a.send(b"x", 0x12)
    assert b.poll(PATIENCE) is True
    assert b.probe(0x13) is b.probe(0x20, mask=0xF0) is None
    assert b.probe(0x10, mask=0xF0).tag == 0x12


@every_size
def test_a_probe_waits_for_a_message_and_leaves_it_queued(wire, size):
    a, b = wire.pair()
    probing = in_thread(b.probe, 2**90, timeout=None)
    sent = noise(size).view(np.float32).reshape(2, -1)
    a.isend(b"another", 1)
    a.isend(sent, 2**90)
    for message in (probing.result(PATIENCE), b.probe(2**90)):
        assert (message.tag, message.nbytes) == (2**90, size)
    for use in (message.recv, message.discard, lambda: message.recv_into(bytearray(size))):
        with pytest.raises(ValueError, match="not claimed"):
            use()
    assert same(b.recv(2**90), sent)


@every_size
def test_only_its_holder_can_receive_a_claimed_message(wire, size):
    a, b = wire.pair()
    sends = [a.isend(noise(size, seed), 4) for seed in range(3)]
    first, second = claim(b), claim(b)
    assert same(b.recv(4), noise(size, 2))
    assert b.probe() is None
    target = np.zeros(size, np.uint8)
    status = second.recv_into(target)
    assert (status.tag, status.nbytes) == (4, size)
    assert same(target, noise(size, 1))
    assert same(first.recv(), noise(size, 0))
    pinwire.wait_all(sends, PATIENCE)
    for use in (first.recv, first.discard, lambda: second.recv_into(target)):
        with pytest.raises(ValueError, match="already"):
            use()


@every_size
def test_a_discarded_message_is_gone_and_its_sender_succeeds(wire, size):
    a, b = wire.pair()
    send = a.isend(noise(size), sync=True)
    a.isend(b"next")
    message = claim(b)
    assert not send.done()
    message.discard()
    assert send.wait(PATIENCE) is None
    with pytest.raises(ValueError, match="already"):
        message.recv()
    del message
    assert b.recv() == b"next"


@every_size
def test_a_dropped_claim_goes_back_to_its_place(wire, size):
    a, b = wire.pair()
    for seed in range(3):
        a.isend(noise(size, seed))
    claims = [claim(b) for _ in range(3)]
    for index in (1, 2, 0):
        claims[index] = None
    assert all(same(b.recv(), noise(size, seed)) for seed in range(3))


@every_size
def test_a_claim_outlasts_a_bad_argument_but_not_a_mismatch(wire, size):
    a, b = wire.pair()
    a.isend(noise(size))
    message = claim(b)
    with pytest.raises((TypeError, ValueError), match="read-only"):
        message.recv_into(bytes(size))
    with pytest.raises(ValueError, match="timeout"):
        message.recv(timeout=-1)
    with pytest.raises(pinwire.MismatchError) as caught:
        message.recv_into(np.zeros(size + 1, np.uint8))
    assert same(caught.value.value, noise(size))
    del message, caught
    assert not b.poll()


def test_a_claimed_message_that_its_sender_withdraws_is_cancelled(wire):
    a, b = wire.pair()
    send = a.isend(noise(LARGE))
    message = claim(b)
    assert send.cancel()
    a.send(b"next")
    with pytest.raises(pinwire.CancelledError, match="withdrew"):
        message.recv(timeout=PATIENCE)
    assert b.recv() == b"next"


def test_probe_raises_once_the_peer_is_gone_and_nothing_matches(wire):
    a, b = wire.pair()
    a.send(b"last", 1)
    a.close()
    with pytest.raises(pinwire.PeerClosedError):
        assert b.probe(2, timeout=PATIENCE)
    message = claim(b, 1)
    assert b.poll()
    assert message.recv() == b"last"


def test_a_claim_on_a_closed_connection_is_closed_too(wire):
    a, b = wire.pair()
    a.send(b"x")
    message = claim(b)
    b.close()
    with pytest.raises(pinwire.ClosedError):
        message.recv()
