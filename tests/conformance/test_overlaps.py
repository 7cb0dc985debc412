"""Targets that overlap get the right values or a ValueError, and moved memory is not touched."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from support.peers import PATIENCE
from support.values import carry

import pinwire

SIZES = pytest.mark.parametrize("size", [8, 100_000])

# With some C++ libraries, PyTorch's first shared tensor opens /dev/urandom for good. That must
# happen before any test, or the leak check would blame the test.
torch.zeros(1).share_memory_()


@SIZES
def test_arrays_of_a_target_may_overlap_only_if_they_get_equal_values(wire, size):
    near, far = wire.pair()
    source, memory = np.arange(1.0, 2 * size + 1), np.zeros(2 * size)
    target = [memory[: size + 2], memory[size:]]
    near.isend([source[: size + 2], source[size:]])
    far.recv_into(target, timeout=PATIENCE)
    assert np.array_equal(memory, source)
    near.isend([source[: size + 2], -source[size:]])
    with pytest.raises(ValueError, match=r"target\[\d\] overlaps"):
        far.recv_into(target, timeout=PATIENCE)
    assert np.array_equal(far.recv(timeout=PATIENCE)[1], -source[size:])


def test_interleaved_arrays_do_not_overlap_and_a_sliding_window_does(wire):
    near, far = wire.pair()
    memory = np.zeros((4, 2))
    near.isend([np.ones(4), np.full(4, 2.0)])
    far.recv_into([memory[:, 0], memory[:, 1]], timeout=PATIENCE)
    assert memory.tolist() == [[1, 2]] * 4
    near.isend(np.arange(6.0).reshape(3, 2))
    with pytest.raises(ValueError, match="overlaps"):
        far.recv_into(as_strided(memory, (3, 2), (8, 8)), timeout=PATIENCE)


@SIZES
@pytest.mark.parametrize("send_first", [True, False])
def test_a_target_may_overlap_the_source_of_its_own_message(wire, size, send_first):
    near, far = wire.pair()
    memory = np.arange(size + 1.0)
    starts = [lambda: near.isend(memory[:-1]), lambda: far.irecv_into(memory[1:])]
    pinwire.wait_all([start() for start in starts[:: 1 if send_first else -1]], PATIENCE)
    assert np.array_equal(memory[1:], np.arange(size))


@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, lambda tensor: tensor.resize_(1 << 22)]
)
def test_a_receive_into_memory_that_pytorch_has_moved_raises(wire, move):
    ends = wire.pair()
    target = torch.zeros(100_000)
    request = ends[1].irecv_into(target)
    move(target)
    ends[0].isend(torch.ones(100_000))
    with pytest.raises(ValueError, match="PyTorch moved"):
        request.wait(PATIENCE)
    assert ends[1].recv(timeout=PATIENCE).all()
    assert carry(ends, "next") == "next"


def test_a_send_or_a_window_of_memory_that_pytorch_has_freed_raises(wire):
    near, far = wire.pair()
    source = torch.ones(1_000_000)
    sending, remote = near.isend(source), far.open_window(near.expose(source).key)
    source.untyped_storage().resize_(0)
    receiving = far.irecv()
    with pytest.raises(ValueError, match="PyTorch moved"):
        sending.wait(PATIENCE)
    with pytest.raises(pinwire.RevokedError):
        remote.read(torch.zeros(1_000_000), timeout=PATIENCE)
    near.send("next")
    assert receiving.wait(PATIENCE) == "next"
