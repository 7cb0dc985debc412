"""Whatever the fast path for small arrays cannot do is left, whole, for the general path."""

import numpy as np
import pytest
from support.payloads import noise, same
from support.peers import PATIENCE

import pinwire


@pytest.fixture
def warm(wire):
    """The first message by each path is logged, and so takes the general one."""

    def make(**options):
        sender, receiver = wire.pair(**options)
        for size in 1, 3000:
            sender.isend(noise(size))
            receiver.recv_into(noise(size), timeout=PATIENCE)
        return sender, receiver

    return make


ARRAYS = [
    *(noise(size) for size in (0, 1, 2048, 2049, *range(4072, 4098))),
    np.array(2.5),
    noise(8).reshape((1,) * 7 + (8,)),
    noise(8).reshape((1,) * 8 + (8,)),
    noise(64)[::2],
    noise(64).reshape(8, 8).T,
    noise(65)[1:].view("i8"),
    *(noise(64).view(dtype) for dtype in (">i4", "M8[s]", "S8", "i4,i4", "q")),
]


def test_arrays_on_either_side_of_each_limit(warm):
    sender, receiver = warm()
    for tag, array in enumerate(ARRAYS):
        sender.send(array, tag)
        got = receiver.recv(timeout=PATIENCE)
        assert same(got, array) and got.flags.writeable
        assert sender.isend(array, tag).status.nbytes == array.nbytes
        status = receiver.recv_into(target := np.zeros_like(array), timeout=PATIENCE)
        assert same(target, array) and status.value is target
        assert (status.tag, status.nbytes) == (tag, array.nbytes)
    assert sender.stats()["sent"] == receiver.stats()["received"]
    assert sender.stats()["sent"]["messages"] == 2 + 2 * len(ARRAYS)


def test_other_kinds_keep_their_types(warm):
    sender, receiver = warm()
    for value in b"", b"abc", bytearray(b"abc"), np.float32(2), None, "abc", [b"abc"]:
        sender.send(value)
        got = receiver.recv(timeout=PATIENCE)
        assert type(got) is type(value) and got == value
    with pytest.raises(TypeError):
        sender.send(np.ma.array([1, 2]))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3), "f4"), ((3, 2), "i4"), (6, "i4")])
def test_a_target_of_the_same_size_must_still_match(warm, shape, dtype):
    sender, receiver = warm()
    array, target = np.arange(6, dtype="i4").reshape(2, 3), np.zeros(shape, dtype)
    sender.send(array)
    with pytest.raises(pinwire.MismatchError) as caught:
        receiver.recv_into(target, timeout=PATIENCE)
    assert same(caught.value.value, array) and not target.any()


def test_a_read_only_target_loses_no_message(warm):
    sender, receiver = warm()
    sender.send(b"abc")
    with pytest.raises((TypeError, ValueError), match="read-only"):
        receiver.recv_into(np.frombuffer(bytes(3), np.uint8))
    receiver.recv_into(target := np.zeros(3, np.uint8), timeout=PATIENCE)
    assert target.tobytes() == b"abc"


def test_older_messages_and_receives_come_first(warm):
    sender, receiver = warm()
    for text, tag in (b"a", 1), (b"b", 2), (b"c", 1):
        sender.send(text, tag)
    assert [receiver.recv(tag, timeout=PATIENCE) for tag in (2, 1, 1)] == [b"b", b"a", b"c"]
    older = receiver.irecv()
    sender.send(b"d")
    sender.send(b"e")
    assert (receiver.recv(timeout=PATIENCE), older.wait(PATIENCE)) == (b"e", b"d")


@pytest.mark.parametrize("options", [{}, {"max_queued_bytes": "64k"}], ids=["ring", "credit"])
def test_sends_keep_their_order_when_room_runs_out(warm, options):
    sender, receiver = warm(**options)
    arrays = [noise(4000 if number % 3 else 8, number) for number in range(600)]
    requests = [sender.isend(array) for array in arrays]
    assert all(same(receiver.recv(timeout=PATIENCE), array) for array in arrays)
    pinwire.wait_all(requests, PATIENCE)


def test_options_and_arguments_still_apply(warm):
    sender, receiver = warm(eager_limit=100, max_message_bytes=50)
    for array, sync in (noise(101), False), (noise(8), True):
        with pytest.raises(TimeoutError):
            sender.send(array, sync=sync, timeout=0.005)
    sender.send(noise(51))
    with pytest.raises(pinwire.LimitError):
        receiver.recv(timeout=PATIENCE)
    assert same(receiver.recv_into(noise(51, 1), timeout=PATIENCE).value, noise(51))


def test_a_window_request_is_no_message(warm):
    sender, receiver = warm()
    remote, local = sender.open_window(receiver.expose(b"abc").key), bytearray(3)
    request = remote.iread(local)
    sender.send(b"mine")
    assert receiver.recv(timeout=PATIENCE) == b"mine"
    assert request.wait(PATIENCE).nbytes == 3 and local == b"abc"


def test_closing_is_noticed(warm):
    sender, receiver = warm()
    sender.send(b"last")
    receiver.send(b"unread")
    sender.close()
    for use in sender.recv, lambda: sender.send(b"a"), lambda: sender.recv_into(noise(6)):
        with pytest.raises(pinwire.ClosedError):
            use()
    assert receiver.recv(timeout=PATIENCE) == b"last"
    for use in receiver.recv, lambda: receiver.send(b"a"):
        with pytest.raises(pinwire.PeerClosedError):
            use()


@pytest.mark.parametrize("with_handlers", [False, True])
def test_small_arrays_and_bytes_take_the_fast_path_and_others_do_not(warm, with_handlers):
    ends = sender, receiver = warm()
    if with_handlers:
        receiver.on("echo", lambda value: value)
        assert sender.call("echo", 1, timeout=PATIENCE) == 1

    def fast_shares(value):
        """Of the sends and of the receives. The handler thread may read a frame now and then."""
        before = [end._source().fast_path_count for end in ends]
        for _ in range(1000):
            sender.send(value)
            receiver.recv(timeout=PATIENCE)
        after = [end._source().fast_path_count for end in ends]
        return [round((new - old) / 1000) for old, new in zip(before, after, strict=True)]

    assert fast_shares(noise(8)) == fast_shares(b"abc") == [1, 1]
    assert fast_shares(noise(64)[::2]) == [0, 1]
    assert fast_shares([b"abc"]) == [0, 0]
    if with_handlers:
        assert sender.call("echo", 2, timeout=PATIENCE) == 2
