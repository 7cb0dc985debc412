"""What `recv_into` takes, and what a mismatch does."""

import array
import mmap

import numpy as np
import pytest
from support.payloads import LARGE, MEDIUM, TINY, every_size, noise, same
from support.peers import PATIENCE

import pinwire


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory[:] = data
    return memory


WRITABLE_BYTES = [bytearray, mapped, lambda data: memoryview(bytearray(data))]


def matrix(size):
    return noise(size).view(np.int32).reshape(2, -1)


def refuses(sender, receiver, sent, target, **keywords):
    """Checks all that a mismatch promises, and returns the error's text."""
    before = bytes(memoryview(target))
    send = sender.isend(sent)
    with pytest.raises(pinwire.MismatchError) as caught:
        receiver.recv_into(target, **keywords)
    kept = caught.value.value
    assert kept == sent if isinstance(sent, bytes) else same(kept, sent)
    assert bytes(memoryview(target)) == before
    assert send.wait(PATIENCE) is None
    assert not receiver.poll()
    return str(caught.value)


@every_size
def test_buffers_arrive_as_their_own_type_or_as_numpy(wire, size):
    a, b = wire.pair()
    data = noise(size).tobytes()
    for sent in (data, bytearray(data), b"", bytearray()):
        a.isend(sent)
        assert b.probe(timeout=PATIENCE).nbytes == len(sent)
        got = b.recv()
        assert (type(got), got) == (type(sent), sent)
    for sent in (
        mapped(data),
        memoryview(data),
        memoryview(data)[::-2],
        memoryview(data).cast("i", (2, size // 8)),
        array.array("d", data),
    ):
        a.isend(sent)
        assert same(b.recv(), np.asarray(memoryview(sent)))


@every_size
def test_a_received_array_is_the_receivers_own(wire, size):
    a, b = wire.pair()
    sent = np.frombuffer(noise(size).tobytes(), np.float64)
    for _ in range(2):
        a.isend(sent)
    first = b.recv()
    assert first.flags.aligned
    first[:] = 1
    assert same(b.recv(), sent)
    assert (first == 1).all()


@every_size
def test_plain_bytes_fill_any_dtype_and_shape(wire, size):
    a, b = wire.pair()
    data = noise(size).tobytes()
    for kind in [bytes, *WRITABLE_BYTES]:
        target = np.zeros((size // 8, 2), np.float32).T
        a.isend(kind(data))
        assert b.recv_into(target).nbytes == size
        assert target.tobytes() == data


@every_size
@pytest.mark.parametrize("spare", [0, 5])
def test_a_plain_bytes_target_takes_any_array_and_may_be_longer(wire, size, spare):
    a, b = wire.pair()
    sent = matrix(size).T
    for kind in WRITABLE_BYTES:
        target = kind(b"\xee" * (size + spare))
        a.isend(sent)
        status = b.recv_into(target)
        assert status.nbytes == size
        assert status.value is target
        assert bytes(target) == sent.tobytes() + b"\xee" * spare


@every_size
@pytest.mark.parametrize("step", [1, -2])
def test_partial_fills_the_start_of_a_longer_vector_in_c_order(wire, size, step):
    a, b = wire.pair()
    count = size // 4
    for sent in (matrix(size).T, matrix(size).tobytes(), np.int32(7), np.zeros((0, 3), np.int32)):
        flat = np.frombuffer(bytes(memoryview(sent)), np.int32)
        memory = np.full(2 * count + 6, -1, np.int32)
        expected = memory.copy()
        expected[::step][: flat.size] = flat
        a.isend(sent)
        assert b.recv_into(memory[::step], partial=True).nbytes == flat.nbytes
        assert same(memory, expected)


@every_size
def test_another_dtype_or_shape_is_a_mismatch_that_names_both(wire, size):
    a, b = wire.pair()
    sent = matrix(size)
    count = sent.size
    for shape, dtype in [
        (sent.shape, "float32"),
        (sent.shape, ">i4"),
        (sent.shape[::-1], "int32"),
        ((count,), "int32"),
        ((1, *sent.shape), "int32"),
        ((2, count), "int32"),
        ((size,), "uint8"),  # an array of bytes is not plain bytes
    ]:
        text = refuses(a, b, sent, np.ones(shape, dtype))
        for part in (dtype, str(shape), "int32", str(sent.shape)):
            assert part in text


@every_size
def test_the_two_exceptions_go_no_further(wire, size):
    a, b = wire.pair()
    sent, count = matrix(size), size // 4
    refuses(a, b, sent, bytearray(size - 1))
    refuses(a, b, sent, memoryview(bytearray(size)).cast("f"))
    refuses(a, b, sent.tobytes(), np.ones(count + 1, np.int32))
    refuses(a, b, sent.tobytes()[1:], np.ones(count, np.int32), partial=True)
    refuses(a, b, sent, np.ones(count - 1, np.int32), partial=True)
    refuses(a, b, sent, np.ones(count + 1, np.float32), partial=True)
    refuses(a, b, sent, np.ones((2, count), np.int32), partial=True)


@every_size
def test_a_posted_receive_meets_a_mismatch_in_the_same_way(wire, size):
    a, b = wire.pair()
    target = np.zeros(3)
    wrong, behind = b.irecv_into(target), b.irecv()
    a.send(noise(size))
    a.send(b"next")
    with pytest.raises(pinwire.MismatchError) as caught:
        wrong.wait()
    assert same(caught.value.value, noise(size))
    assert not target.any()
    assert behind.wait() == b"next"


@pytest.mark.parametrize("limit", [TINY, MEDIUM, LARGE])
def test_a_mismatch_above_max_queued_bytes_fails_on_both_sides(wire, limit):
    a, b = wire.pair(far={"max_queued_bytes": limit})
    target = np.zeros(3)
    refuses(a, b, noise(limit), target)
    send = a.isend(noise(limit + 1))
    with pytest.raises(pinwire.MismatchError, match=rf"float64.*{limit + 1}") as caught:
        b.recv_into(target)
    assert caught.value.value is None
    assert not target.any()
    with pytest.raises(pinwire.MismatchError, match="max_queued_bytes"):
        send.wait(PATIENCE)
    a.isend(b"next")
    assert b.recv() == b"next"


@every_size
def test_max_message_bytes_bounds_what_recv_allocates_and_keeps_the_message(wire, size):
    a, b = wire.pair(far={"max_message_bytes": size})
    posted = b.irecv()
    sends = [a.isend(noise(length)) for length in (size + 1, size + 2, size)]
    for receive in (posted.wait, b.recv):
        with pytest.raises(pinwire.LimitError, match=rf"{size + 1} bytes.*\({size}\)"):
            receive()
    target = np.zeros(size + 1, np.uint8)
    b.recv_into(target)
    assert same(target, noise(size + 1))
    message = b.probe(claim=True, timeout=PATIENCE)
    with pytest.raises(pinwire.LimitError):
        message.recv()
    message.discard()
    assert same(b.recv(), noise(size))
    pinwire.wait_all(sends, PATIENCE)


def test_a_receive_needs_no_size_and_survives_a_small_target(wire):
    a, b = wire.pair()
    huge = np.arange(100 << 17, dtype=np.uint64)  # 100 MiB
    receives = [b.irecv(), b.irecv()]
    a.send(b"ten bytes!")
    a.send(huge)
    assert receives[0].wait() == b"ten bytes!"
    assert np.array_equal(receives[1].wait(), huge)
    text = refuses(a, b, bytes(LARGE), bytearray(1234))
    assert str(LARGE) in text
    assert "1234" in text
    a.send(b"still open")
    assert b.recv() == b"still open"
