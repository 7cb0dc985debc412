"""Non-blocking calls: waiting, cancelling and dropping them."""

import time
import weakref

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE, eventually, in_thread

import pinwire


@every_size
def test_requests_give_what_the_blocking_calls_give(wire, size):
    a, b = wire.pair()
    sent, target = noise(size), np.zeros(size, np.uint8)
    receive, fill = b.irecv(1), b.irecv_into(target, 2)
    assert (receive.done(), receive.status, fill.done(), fill.status) == (False, None) * 2
    send = a.isend(sent, 1)
    a.send(sent, 2)
    assert send.wait() is None
    assert same(receive.wait(), sent)
    assert receive.wait() is receive.wait() is receive.status.value
    assert fill.wait().value is target
    assert same(target, sent)
    for request, tag in ((send, 1), (receive, 1), (fill, 2)):
        assert not request.cancel()
        assert request.done()
        assert (request.status.tag, request.status.nbytes) == (tag, size)


@every_size
def test_requests_finish_when_they_are_only_polled(wire, size):
    a, b = wire.pair()
    send, receive = a.isend(noise(size)), b.irecv()
    assert eventually(lambda: send.done() and receive.done())
    assert same(receive.wait(0), noise(size))


@every_size
def test_the_source_may_be_reused_once_a_send_has_finished(wire, size):
    a, b = wire.pair()
    receives = [b.irecv() for _ in range(6)]
    source = np.empty(size, np.uint8)
    for seed in range(6):
        source[:] = noise(size, seed)
        a.send(source) if seed % 2 else a.isend(source).wait()
    source[:] = 0
    assert all(same(receive.wait(), noise(size, seed)) for seed, receive in enumerate(receives))


@pytest.mark.parametrize(
    ("size", "sync"), [(0, True), (TINY, True), (MEDIUM, True), (LARGE, False)]
)
def test_a_sync_or_large_send_waits_for_a_matching_receive(wire, size, sync):
    a, b = wire.pair()
    send, other = a.isend(noise(size), 1, sync=sync), b.irecv(2)
    assert b.probe(timeout=PATIENCE).nbytes == size
    with pytest.raises(TimeoutError):
        send.wait(0.01)
    assert same(b.recv(1), noise(size))
    assert send.wait(PATIENCE) is None
    assert not other.done()


def test_two_peers_that_both_send_first_use_isend(wire):
    def exchange(conn, ours, theirs):
        send = conn.isend(noise(LARGE, ours))
        assert same(conn.recv(), noise(LARGE, theirs))
        send.wait()

    conn, child = wire.spawn(exchange, 1, 2)
    exchange(conn, 2, 1)
    child.finish()


@every_size
def test_a_cancelled_receive_takes_nothing(wire, size):
    a, b = wire.pair()
    target = np.zeros(size, np.uint8)
    cancelled, kept = b.irecv_into(target), b.irecv()
    assert cancelled.cancel()
    assert not cancelled.cancel()
    assert cancelled.done()
    assert cancelled.status is None
    for _ in range(2):
        with pytest.raises(pinwire.CancelledError):
            cancelled.wait()
    a.send(noise(size))
    assert same(kept.wait(), noise(size))
    assert not target.any()


@pytest.mark.parametrize("size", [TINY, LARGE])
@pytest.mark.parametrize("seen", [False, True])
def test_a_cancelled_send_is_never_delivered(wire, size, seen):
    a, b = wire.pair()
    send = a.isend(noise(size), sync=True)
    if seen:
        assert b.probe(timeout=PATIENCE)
    assert send.cancel()
    with pytest.raises(pinwire.CancelledError):
        send.wait()
    a.send(b"next")
    assert b.recv() == b"next"
    assert not b.poll()


def test_cancel_wakes_a_thread_that_waits(wire):
    a, _ = wire.pair()
    for request in (a.irecv(), a.isend(noise(LARGE))):
        waiter = in_thread(request.wait)
        time.sleep(0.01)
        assert request.cancel()
        assert isinstance(waiter.exception(PATIENCE), pinwire.CancelledError)


@pytest.mark.parametrize("eager_limit", [None, "64 MiB"])
def test_a_half_filled_receive_gives_its_message_back_in_place(wire, eager_limit):
    a, b = wire.pair(eager_limit=eager_limit)
    sent = noise(12 << 20) | 1
    end = time.monotonic() + PATIENCE
    while time.monotonic() < end:
        target = np.zeros((3 << 10, 5000), np.uint8)[:, :4096]
        receive = b.irecv_into(target)
        sends = [a.isend(sent.reshape(target.shape)), a.isend(b"behind it")]
        while not target[0, 0]:
            time.sleep(0)
        cancelled = receive.cancel()
        left = target.copy()
        assert same((b.recv() if cancelled else left).ravel(), sent)
        assert b.recv() == b"behind it"
        pinwire.wait_all(sends)
        assert same(target, left), "written to after the cancel"
        if cancelled and not left[-1, -1]:
            return
    pytest.fail("no receive could be cancelled halfway")


@pytest.mark.parametrize("size", [MEDIUM, LARGE])
def test_cancels_that_race_with_transfers_lose_and_repeat_nothing(wire, size):
    def send_and_cancel(conn):
        delivered = []
        for number in range(100):
            source = np.full(size, number, np.uint8)
            send = conn.isend(source, sync=number % 2)
            pinwire.wait([send], number % 10 * 1e-4)
            if not send.cancel():
                send.wait()
                delivered.append(number)
            source[:] = 255
        conn.send(bytes(delivered))

    conn, child = wire.spawn(send_and_cancel)
    got, turn = [], 0
    while True:
        turn += 1
        receive = conn.irecv()
        pinwire.wait([receive], turn % 7 * 5e-5)
        if receive.cancel():
            continue
        if isinstance(message := receive.wait(), bytes):
            break
        assert message.min() == message.max()
        got.append(message[0])
    assert bytes(got) == message
    child.finish()


@every_size
def test_dropped_requests_carry_on(wire, size):
    a, b = wire.pair()
    target = np.zeros(size, np.uint8)
    b.irecv_into(target, 1)
    b.irecv(2)
    for tag in (1, 2, 3):
        a.isend(noise(size, tag), tag)  # nothing else holds the array
    assert same(b.recv(), noise(size, 3))
    assert eventually(lambda: same(target, noise(size, 1)))


@every_size
def test_a_finished_request_lets_go_of_its_source(wire, size):
    a, b = wire.pair()
    source = noise(size).copy()
    alive = weakref.ref(source)
    send = a.isend(source)
    del source
    b.recv()
    send.wait()
    assert alive() is None


def test_a_buffer_cannot_be_resized_under_a_request(wire):
    a, b = wire.pair()
    target = bytearray(8)
    receive = b.irecv_into(target)
    with pytest.raises(BufferError):
        target.extend(bytes(1000))
    a.send(b"12345678")
    receive.wait()
    target.extend(b"9")
    assert target == b"123456789"
