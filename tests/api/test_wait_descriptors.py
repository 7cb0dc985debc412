"""`wait` on what is not pinwire's own, and the timeouts that `multiprocessing` allows."""

import multiprocessing
import os
import socket
import time
from datetime import timedelta

import pytest
from support.peers import PATIENCE, in_thread

import pinwire
from pinwire._linux.poller import DescriptorSet


@pytest.fixture
def sockets(cleanup):
    return [cleanup.enter_context(end) for end in socket.socketpair()]


@pytest.mark.parametrize("quiet", [0, 20])
def test_a_sleep_ends_for_either_kind_of_item(wire, sockets, quiet, monkeypatch):
    (a, b), (near, far) = wire.pair(), sockets
    items = [far, b, *(a.irecv(1) for _ in range(quiet))]
    sleep = DescriptorSet.sleep  # a missed wake-up must not hide behind the periodic check
    monkeypatch.setattr(DescriptorSet, "sleep", lambda self, epoll, _: sleep(self, epoll, -1))
    for send, item, receive in (a.send, b, b.recv), (near.send, far, lambda: far.recv(1)):
        waiter = in_thread(pinwire.wait, items)
        time.sleep(0.01)
        assert not waiter.done()
        send(b"x")
        assert waiter.result(PATIENCE) == [item]
        assert receive() == b"x"


def test_ready_items_come_in_the_order_given_and_stay_ready(wire, sockets):
    (a, b), (near, far) = wire.pair(), sockets
    a.send(1)
    near.send(b"x")
    with open(__file__) as file:
        for _ in range(2):
            ready = pinwire.wait([far.fileno(), near, a, b, file, far])
            assert ready == [far.fileno(), b, file, far]
    assert pinwire.wait([near, a], 0.01) == []


def test_a_sentinel_is_ready_when_its_process_has_ended(wire):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[PATIENCE])
    process.start()
    items = [wire.pair()[0], process.sentinel]
    assert pinwire.wait(items, 0) == []
    process.kill()
    assert pinwire.wait(items, PATIENCE) == [process.sentinel]
    process.join()
    process.close()


def test_what_is_no_open_descriptor_is_an_error(sockets):
    fd = os.dup(0)
    os.close(fd)
    with pytest.raises(OSError, match=f"descriptor {fd}: it is not open"):
        pinwire.wait([fd], 0)
    sockets[0].close()
    for item in sockets[0], -1, 2**31:
        with pytest.raises(ValueError, match="is closed, or is no descriptor"):
            pinwire.wait([item], 0)
    for item in True, 1.0, "1":
        with pytest.raises(TypeError, match="objects with fileno"):
            pinwire.wait([item], 0)


@pytest.mark.parametrize("timeout", [-1, -0.5, -float("inf"), timedelta(seconds=-1)])
def test_a_negative_timeout_is_0_in_poll_and_wait(wire, timeout):
    a, b = wire.pair()
    assert (b.poll(timeout), pinwire.wait([b], timeout)) == (False, [])
    a.send(1)
    assert (b.poll(timeout), pinwire.wait([b], timeout)) == (True, [b])
