"""Many threads share one connection."""

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, noise, same
from support.peers import PATIENCE, in_thread

import pinwire

SIZES = [TINY, MEDIUM, TINY, LARGE] * 6


def in_threads(count, function):
    return [call.result(PATIENCE) for call in [in_thread(function, n) for n in range(count)]]


def test_threads_with_their_own_tags_get_their_own_answers(wire):
    def echo_in_threads(conn):
        in_threads(6, lambda tag: [conn.send(conn.recv(tag), tag) for _ in SIZES])

    def ask(tag):
        for turn, size in enumerate(SIZES):
            sent = noise(size, 100 * tag + turn)
            conn.send(sent, tag, sync=turn % 3 == 0)
            assert same(conn.recv(tag), sent)

    conn, child = wire.spawn(echo_in_threads)
    in_threads(6, ask)
    child.finish()


def test_competing_receivers_get_each_message_once_and_in_order(wire):
    def send_in_threads(conn):
        def send(thread):
            for turn, size in enumerate(SIZES):
                conn.send(np.full(size // 2, 100 * thread + turn, np.int16))

        in_threads(4, send)

    def take(thread):
        receive = [
            conn.recv,
            lambda: conn.irecv().wait(),
            lambda: conn.probe(claim=True, timeout=None).recv(),
        ][thread % 3]
        numbers = []
        with pytest.raises(pinwire.PeerClosedError):
            while True:
                array = receive()
                assert array.min() == array.max()
                numbers.append(int(array[0]))
        return numbers

    conn, child = wire.spawn(send_in_threads)
    taken = in_threads(6, take)
    child.finish()
    expected = [100 * thread + turn for thread in range(4) for turn in range(len(SIZES))]
    assert sorted(number for numbers in taken for number in numbers) == expected
    for numbers in taken:
        assert sorted(numbers, key=lambda number: number // 100) == sorted(numbers)


def test_threads_that_wait_for_one_request_all_get_its_result(wire):
    a, b = wire.pair()
    receive = b.irecv()
    waiters = [in_thread(receive.wait) for _ in range(4)]
    a.send(noise(LARGE))
    assert all(waiter.result(PATIENCE) is receive.wait() for waiter in waiters)
    assert same(receive.wait(), noise(LARGE))


def test_closing_under_busy_threads_ends_each_with_an_error(wire):
    a, b = wire.pair()

    def repeat(call, *arguments):
        while True:
            call(*arguments)

    busy = [in_thread(repeat, a.send, noise(size), 1) for size in (MEDIUM, LARGE)]
    busy += [in_thread(repeat, b.recv) for _ in range(2)]
    for _ in range(10):
        b.recv()
    in_threads(3, lambda _: b.close())
    errors = [type(call.exception(PATIENCE)) for call in busy]
    assert errors == [pinwire.PeerClosedError] * 2 + [pinwire.ClosedError] * 2
