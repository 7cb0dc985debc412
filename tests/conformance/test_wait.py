"""`wait` and `wait_all`."""

import time

import pytest
from support.payloads import LARGE, every_size, noise, same
from support.peers import PATIENCE, in_thread

import pinwire


def asleep_in_wait(items, **keywords):
    waiter = in_thread(pinwire.wait, items, **keywords)
    time.sleep(0.01)
    assert not waiter.done()
    return waiter


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_wait_returns_nothing_at_the_timeout(wire, timeout):
    a, b = wire.pair()
    items = [a, wire.listen(), b.irecv(1), b.isend(b"", sync=True)]
    began = time.monotonic()
    assert pinwire.wait(items, timeout, tag=1) == []
    assert time.monotonic() - began >= timeout


@every_size
def test_wait_wakes_for_a_message_and_leaves_it_queued(wire, size):
    (_, quiet), (a, b) = wire.pair(), wire.pair()
    waiter = asleep_in_wait([quiet, b])
    a.isend(noise(size))
    assert waiter.result(PATIENCE) == [b]
    assert same(b.recv(), noise(size))
    assert pinwire.wait([quiet, b], 0) == []


def test_wait_heeds_tag_and_mask(wire):
    a, b = wire.pair()
    a.send(b"", 0x21)
    waiter = asleep_in_wait([b], tag=0x10, mask=0xF0)
    a.send(b"", 0x1F)
    assert waiter.result(PATIENCE) == [b]
    assert pinwire.wait([b], 0, tag=0x10) == []


@every_size
def test_wait_wakes_for_requests(wire, size):
    a, b = wire.pair()
    idle, receive = b.irecv(9), b.irecv(1)
    waiter = asleep_in_wait([idle, receive])
    a.isend(noise(size), 1)
    assert waiter.result(PATIENCE) == [receive]
    send = a.isend(noise(size), 2, sync=True)
    waiter = asleep_in_wait([idle, send])
    b.recv(2)
    assert waiter.result(PATIENCE) == [send]


def test_wait_wakes_for_a_listener(wire):
    listener = wire.listen()
    waiter = asleep_in_wait([listener])
    wire.own(pinwire.connect(listener.address, **wire.options))
    assert waiter.result(PATIENCE) == [listener]
    wire.own(listener.accept(0))
    assert pinwire.wait([listener], 0) == []


def test_a_connection_whose_peer_is_gone_is_ready_for_any_tag(wire):
    a, b = wire.pair()
    waiter = asleep_in_wait([b], tag=5)
    a.close()
    assert waiter.result(PATIENCE) == [b]


def test_wait_raises_for_a_connection_closed_here(wire):
    _, b = wire.pair()
    waiter = asleep_in_wait([b])
    b.close()
    assert isinstance(waiter.exception(PATIENCE), pinwire.ClosedError)


def test_wait_returns_all_that_are_ready_in_the_order_given(wire):
    a, b = wire.pair()
    sent, cancelled, idle = a.isend(b"x"), a.irecv(), a.irecv()
    cancelled.cancel()
    sent.wait()
    assert b.poll(PATIENCE)
    assert pinwire.wait(iter([cancelled, a, b, idle, sent])) == [cancelled, b, sent]


def test_wait_all_gives_results_in_the_order_of_the_requests(wire):
    (a, b), (c, d) = wire.pair(), wire.pair()
    target = bytearray(LARGE)
    requests = [b.irecv(2), d.irecv_into(target), b.irecv(1), c.isend(b"c" * LARGE)]
    a.send(b"one", 1)
    a.send(b"two", 2)
    two, status, one, nothing = pinwire.wait_all(request for request in requests)
    assert (two, status.value, one, nothing) == (b"two", b"c" * LARGE, b"one", None)
    assert pinwire.wait_all([]) == []


def test_wait_all_loses_nothing_when_it_raises(wire):
    a, b = wire.pair()
    early, wrong, late = b.irecv(1), b.irecv_into(bytearray(1), 2), b.irecv(3)
    a.send(b"early", 1)
    a.send(b"too long", 2)
    with pytest.raises(TimeoutError):
        pinwire.wait_all([early, late], 0.01)
    with pytest.raises(pinwire.MismatchError):
        pinwire.wait_all([early, wrong, late], PATIENCE)
    a.send(b"late", 3)
    assert pinwire.wait_all([early, late]) == [b"early", b"late"]
