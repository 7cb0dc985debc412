"""What a Transfer refuses, and what it notices about its arrays between starts."""

import asyncio
import gc
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from support.payloads import LARGE, TINY, noise, same
from support.peers import PATIENCE, eventually, in_thread

import pinwire


def carry(send, receive):
    return pinwire.wait_all(pinwire.start_all([receive, send]), PATIENCE)[0]


def test_one_that_is_running_is_refused_and_so_is_its_whole_list(wire):
    a, b = wire.pair()
    small, large = a.send_init(noise(TINY), 1), a.send_init(noise(LARGE), 2)
    request = large.start()
    for start in large.start, large.run, lambda: pinwire.start_all([small, large]):
        with pytest.raises(ValueError, match="still running"):
            start()
    with pytest.raises(ValueError, match="same Transfer twice"):
        pinwire.start_all([small, small])
    with pytest.raises(TypeError, match="takes transfers; got Request"):
        pinwire.start_all([small, request])
    with pytest.raises(TypeError, match="a list of transfers"):
        pinwire.start_all(small)
    assert same(b.recv(timeout=PATIENCE), noise(LARGE)) and not b.poll(0.02)
    assert eventually(request.done)
    assert [one.tag for one in pinwire.wait_all(pinwire.start_all([small]))] == [1]
    assert large.start().cancel()


def test_one_that_another_thread_runs_is_refused(wire):
    a, b = wire.pair()
    receive = b.recv_init(np.zeros(TINY, np.uint8))
    running = in_thread(receive.run, PATIENCE)
    assert eventually(b.pending)
    with pytest.raises(ValueError, match="still running"):
        receive.start()
    a.send(noise(TINY))
    assert same(running.result().value, noise(TINY))


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_dropped_request_runs_on_and_fills_the_target(wire, size):
    a, b = wire.pair()
    source, targets = noise(size).copy(), np.zeros((2, size), np.uint8)
    send, receive = a.send_init([source, source]), b.recv_init(list(targets))
    receive.start()
    with pytest.raises(ValueError, match="still running"):
        receive.start()
    send.run(PATIENCE)
    assert not b.poll()  # which reads a small message, since that wakes no thread
    assert eventually(lambda: same(targets[0], source) and same(targets[1], source))

    def starts_again():
        with suppress(ValueError):  # the thread that filled the target may not have finished
            return receive.start().cancel()

    assert eventually(starts_again)


def test_a_list_of_large_ones_runs_on_without_its_caller(wire):
    a, b = wire.pair()
    targets = np.zeros((2, LARGE), np.uint8)
    requests = pinwire.start_all([b.recv_init(row, tag) for tag, row in enumerate(targets)])
    for tag in range(2):
        a.send(noise(LARGE), tag, timeout=PATIENCE)
    assert all(same(status.value, noise(LARGE)) for status in pinwire.wait_all(requests, PATIENCE))


@pytest.mark.parametrize("early", [0, 20, 40])
def test_a_long_list_of_small_receives_takes_early_and_late_messages_in_order(wire, early):
    a, b = wire.pair()
    targets = np.full((40, 1), -1)
    for number in range(early):
        a.send(np.array([number]))
    requests = pinwire.start_all([b.recv_init(row) for row in targets])
    for number in range(early, 40):
        a.send(np.array([number]))
    pinwire.wait_all(requests, PATIENCE)
    assert targets.ravel().tolist() == list(range(40))


def test_a_closed_connection_is_refused(wire):
    (a, b), (c, d) = wire.pair(), wire.pair()
    transfers = a.send_init(noise(TINY)), a.recv_init(noise(TINY))
    a.close()
    for transfer in transfers:
        for start in transfer.run, transfer.start:
            with pytest.raises(pinwire.ClosedError):
                start()
        with pytest.raises(pinwire.ClosedError):
            pinwire.start_all([c.send_init(noise(TINY)), transfer])
    with pytest.raises(pinwire.ClosedError):
        a.send_init(noise(TINY))
    with pytest.raises(pinwire.PeerClosedError):
        b.recv_init(noise(TINY)).run(PATIENCE)
    assert not d.poll()


CHANGES = {
    "resized": lambda array: array.resize(1 << 20, refcheck=False),
    "shrunk": lambda array: array.resize(4, refcheck=False),
    "reshaped": lambda array: array.resize((2, 4), refcheck=False),
    "retyped": lambda array: array.__setstate__(noise(8).view("i1").__reduce__()[2]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_bare", [True, False])
def test_an_array_that_has_changed_is_refused_by_name(wire, change, is_bare):
    a, b = wire.pair()
    source, target = noise(8).copy(), np.zeros(8, np.uint8)
    wrap = (lambda array: array) if is_bare else (lambda array: {"w": [noise(3), array]})
    send, receive = a.send_init(wrap(source)), b.recv_init(wrap(target))
    for _ in range(2):
        carry(send, receive)
    a.send("queued")
    for array, transfer, name in (source, send, "obj"), (target, receive, "target"):
        CHANGES[change](array)
        path = "" if is_bare else r'\["w"\]\[1\]'
        for start in transfer.run, transfer.start:
            with pytest.raises(ValueError, match=f"^{name}{path} has changed since"):
                start()
    assert b.recv(timeout=PATIENCE) == "queued" and not b.poll()


def test_an_array_whose_memory_has_moved_is_followed(wire):
    a, b = wire.pair()
    source, target = noise(LARGE).copy(), np.zeros(LARGE, np.uint8)
    send, receive = a.send_init(source), b.recv_init(target)
    carry(send, receive)
    before = source.ctypes.data, target.ctypes.data
    source.__setstate__(noise(LARGE, 5).__reduce__()[2])
    target.__setstate__(noise(LARGE, 6).__reduce__()[2])
    assert before != (source.ctypes.data, target.ctypes.data)
    carry(send, receive)
    assert same(target, noise(LARGE, 5))


def test_a_target_that_has_become_read_only_is_refused(wire):
    _, b = wire.pair()
    receive = b.recv_init(target := np.zeros(TINY, np.uint8))
    target.flags.writeable = False
    with pytest.raises(ValueError, match="now a read-only ndarray"):
        receive.start()


def test_bad_arguments_are_refused_when_it_is_made(wire):
    a, _ = wire.pair()
    with pytest.raises(TypeError, match="come from send_init"):
        pinwire.Transfer()
    with pytest.raises(ValueError, match="tag must be"):
        a.send_init(noise(1), -1)
    with pytest.raises(TypeError, match=r"obj\[1\]"):
        a.send_init([1, object()])
    with pytest.raises(TypeError, match="target must be"):
        a.recv_init(3)
    near, far = pinwire.pair()
    with near, far:
        with pytest.raises(TypeError, match="only once"):
            a.send_init({"end": far})
        near.send(1)
        assert far.recv(timeout=PATIENCE) == 1


def test_a_mask_gives_each_status_its_own_tag(wire):
    a, b = wire.pair()
    receive, statuses = b.recv_init(np.zeros(TINY, np.uint8), 4, mask=4), []
    for tag in 4, 5, 5, 2**70 + 5, 6:
        a.send(noise(TINY), tag)
        statuses.append(receive.run(PATIENCE))
    assert [status.tag for status in statuses] == [4, 5, 5, 2**70 + 5, 6]


def test_small_arrays_take_the_fast_path(wire):
    a, b = wire.pair()
    sources, targets = noise(160).reshape(20, 8), np.zeros((20, 8), np.uint8)
    sends, receives = list(map(a.send_init, sources)), list(map(b.recv_init, targets))
    sends[0].run()
    receives[0].run(PATIENCE)
    pinwire.start_all(sends)
    assert all(request.done() for request in pinwire.start_all(receives))
    assert same(targets, sources)
    assert a._source().fast_path_count == b._source().fast_path_count == 20


def test_views_that_are_copied_to_be_sent_are_copied_at_each_start(wire):
    a, b = wire.pair()
    records = np.zeros(5, "i4,f8,i2")
    buffer = bytearray(4)
    send = a.send_init([records[["f0", "f2"]], buffer])
    for value in 1, 2:
        records["f2"], buffer[0] = value, value
        send.run(PATIENCE)
        part, data = b.recv(timeout=PATIENCE)
        assert part["f2"].tolist() == [value] * 5 and data == bytes([value, 0, 0, 0])


def test_arrays_inside_pickled_values_are_fixed_with_a_warning(wire):
    a, b = wire.pair(allow_pickle=True)
    array = np.zeros(5)
    with pytest.warns(UserWarning, match="state_dict"):
        send = a.send_init([array, SimpleNamespace(array=array)])
    array[:] = 1
    send.run(PATIENCE)
    live, fixed = b.recv(timeout=PATIENCE)
    assert live.tolist() == [1] * 5 and fixed.array.tolist() == [0] * 5


def test_an_array_that_is_pickled_whole_is_fixed_with_a_warning(wire):
    a, b = wire.pair(allow_pickle=True)
    array = np.ma.zeros(5)
    with pytest.warns(UserWarning, match="as they are now"):
        send = a.send_init(array)
    array[:] = 1
    send.run(PATIENCE)
    assert b.recv(timeout=PATIENCE).tolist() == [0] * 5


def test_shared_arrays_are_mapped_at_each_start(wire):
    a, b = wire.pair()
    source, target = pinwire.empty(LARGE, "u1"), np.zeros(LARGE, np.uint8)
    send, receive = a.send_init({"x": source, "n": 3}), b.recv_init({"x": target})
    for seed in range(3):
        source[:] = noise(LARGE, seed)
        assert carry(send, receive).path == "mapped" and same(target, source)


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_an_array_may_be_sent_and_filled_at_once(wire, size):
    a, b = wire.pair()
    array = noise(size, 0).copy()
    send, receive = a.send_init(array), a.recv_init(array)
    for seed in range(3):
        requests = pinwire.start_all([receive, send][:: 1 if seed % 2 else -1])
        answer = b.isend(noise(size, seed + 1))
        assert same(b.recv(timeout=PATIENCE), noise(size, seed))
        pinwire.wait_all([*requests, answer], PATIENCE)
        assert same(array, noise(size, seed + 1))


def test_it_holds_its_arrays_and_its_connection_until_it_is_dropped():
    a, b = pinwire.pair()
    with b:
        source = noise(TINY).copy()
        send, held = a.send_init([source]), weakref.ref(source)
        del a, source
        gc.collect()
        send.run(PATIENCE)
        assert same(b.recv(timeout=PATIENCE)[0], noise(TINY))
        del send
        assert held() is None
        with pytest.raises(pinwire.PeerClosedError):
            b.recv(timeout=PATIENCE)


def test_its_requests_can_be_awaited():
    async def main():
        a, b = pinwire.aio.pair()
        async with a, b:
            source, target = noise(LARGE), np.zeros(LARGE, np.uint8)
            await asyncio.gather(a.send_init(source).start(), b.recv_init(target).start())
            assert same(target, source)

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
