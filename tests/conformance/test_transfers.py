"""Persistent requests: `send_init`, `recv_init` and `start_all`."""

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE

import pinwire


@every_size
def test_each_start_moves_the_current_contents(wire, size):
    a, b = wire.pair()
    source, target = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    send, receive = a.send_init(source, 7), b.recv_init(target, 7)
    for seed in range(6):
        source[:] = noise(size, seed)
        started, run = (send, receive) if seed % 2 else (receive, send)
        request = started.start()
        statuses = run.run(timeout=PATIENCE), request.wait(PATIENCE)
        assert same(target, noise(size, seed))
        assert [(status.tag, status.nbytes) for status in statuses] == [(7, size)] * 2
        assert statuses[1 - seed % 2].value is target
        assert request.status is statuses[1]
    assert a.stats()["sent"]["messages"] == b.stats()["received"]["messages"] == 6


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_structure_keeps_its_other_values(wire, size):
    a, b = wire.pair()
    strided, tied = np.zeros(2 * size, np.uint8)[::2], np.zeros(size, np.uint8)
    message = {"step": 1, "x": [strided, b"fixed"], "tied": tied, "twin": tied}
    target = {"x": [np.zeros(size, np.uint8)], "tied": noise(size), "twin": noise(size)[::-1]}
    send, receive = a.send_init(message), b.recv_init(target)
    message["step"], message["tied"] = 2, noise(size)
    for seed in range(3):
        strided[:], tied[:] = noise(size, seed), noise(size, seed + 9)
        value = pinwire.wait_all(pinwire.start_all([receive, send]), PATIENCE)[0].value
        assert (value["step"], value["x"][1]) == (1, b"fixed")
        assert value["x"][0] is target["x"][0] and same(target["x"][0], noise(size, seed))
        assert same(target["tied"], tied) and same(target["twin"], tied)


def test_start_all_keeps_the_order_among_ordinary_calls(wire):
    a, b = wire.pair()
    sizes = [TINY] * 40 + [MEDIUM, LARGE] + [TINY] * 3
    sources = [np.zeros(size, np.uint8) for size in sizes]
    sends = [a.send_init(source) for source in sources]
    for turn in range(3):
        for number, source in enumerate(sources):
            source[:] = noise(source.size, number + turn)
        a.send("first")
        requests = [*pinwire.start_all(iter(sends)), a.isend("last")]
        assert b.recv(timeout=PATIENCE) == "first"
        assert all(same(b.recv(timeout=PATIENCE), source) for source in sources)
        assert b.recv(timeout=PATIENCE) == "last"
        assert [status.nbytes for status in pinwire.wait_all(requests, PATIENCE)[:-1]] == sizes


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_message_that_does_not_fit_is_a_mismatch(wire, size):
    a, b = wire.pair()
    receive = b.recv_init(target := np.zeros(size, np.uint8))
    for _ in range(2):
        a.isend(wrong := noise(size).view("i1"))
        with pytest.raises(pinwire.MismatchError) as caught:
            receive.run(timeout=PATIENCE)
        assert same(caught.value.value, wrong) and not target.any()
        a.isend(np.zeros(size, np.uint8))
        receive.run(timeout=PATIENCE)


def test_it_starts_again_after_a_timeout_or_a_cancellation(wire):
    a, b = wire.pair()
    source, target = noise(LARGE), np.zeros(LARGE, np.uint8)
    send, receive = a.send_init(source, 1), b.recv_init(target, 2)
    for transfer in send, receive:
        with pytest.raises(TimeoutError):
            transfer.run(timeout=0.01)
        assert transfer.start().cancel()
    request = receive.start()
    a.send(noise(LARGE, 3), 2, timeout=PATIENCE)
    assert same(request.wait(PATIENCE).value, noise(LARGE, 3))
    source[:] = noise(LARGE, 4)
    request = send.start()
    assert same(b.recv(1, timeout=PATIENCE), noise(LARGE, 4)) and request.wait(PATIENCE).tag == 1
    assert not b.poll()
