"""`wait` passes over quiet connections in a long list, and must miss none of their news."""

import os

import pytest
from support.peers import PATIENCE, in_thread
from support.stage import linger

import pinwire


def settle(items, **selector):
    for _ in range(40):
        assert pinwire.wait(items, 0, **selector) == []


@pytest.fixture
def crowd(wire):
    near, far = zip(*[wire.pair() for _ in range(80)], strict=True)
    settle(near)
    return near, far


def test_each_message_shows_at_once(crowd):
    near, far = crowd
    for number in (3, 79, 3):
        far[number].send(number)
        assert pinwire.wait(near, 0) == [near[number]]
        assert near[number].recv() == number
        settle(near)
    for conn in far:
        conn.send(None)
    assert pinwire.wait(near, 0) == list(near)


def test_a_message_that_one_selector_passed_over_shows_for_another(crowd):
    near, far = crowd
    far[5].send(None, 1)
    settle(near, tag=2)
    assert pinwire.wait(near, 0, tag=1) == [near[5]]


def test_a_close_on_either_side_shows(crowd):
    near, far = crowd
    far[1].close()
    assert pinwire.wait(near, 0) == [near[1]]
    near[2].close()
    with pytest.raises(pinwire.ClosedError):
        pinwire.wait(near[2:], 0)


def test_a_death_shows(wire, crowd):
    conn, child = wire.spawn(linger)
    settle([*crowd[0], conn])
    child.kill()
    assert pinwire.wait([*crowd[0], conn], PATIENCE) == [conn]


def test_two_threads_wait_for_the_same_list(crowd):
    near, far = crowd
    for number in range(0, 80, 8):
        waits = [in_thread(pinwire.wait, near, PATIENCE) for _ in range(2)]
        assert pinwire.wait(near, 0.002) == []
        far[number].send(None)
        assert [wait.result(PATIENCE) for wait in waits] == [[near[number]]] * 2
        near[number].recv()


def test_requests_that_share_a_connection(wire):
    near, far = wire.pair()
    requests = [near.irecv(tag) for tag in range(20)]
    settle(requests)
    far.send(None, 7)
    assert pinwire.wait(requests, 0) == [requests.pop(7)]
    settle(requests)
    requests[0].cancel()
    assert pinwire.wait(requests, 0) == requests[:1]


def test_a_forked_child_is_refused(wire, crowd):
    def child():
        with pytest.raises(pinwire.ClosedError):
            pinwire.wait(crowd[0], 0)
        os._exit(0)

    wire.fork(child).finish()
