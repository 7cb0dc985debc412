"""Slicing and host copies, on the host and on a device that the CPU cannot read."""

import copy
import pickle

import ml_dtypes  # noqa: F401 (it gives NumPy the names of its types)
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from support.device import install_accelerators, use_the_cuda_double
from support.doubles import isolated
from support.tensors import tensor_like

import pinwire

VALUES = np.arange(60, dtype=np.int32).reshape(3, 4, 5)


@pytest.fixture(autouse=True)
def accelerators(monkeypatch):
    install_accelerators(monkeypatch)


def test_attributes():
    tensor = tensor_like(VALUES, "rocm:1")
    assert isinstance(tensor, pinwire.Tensor)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((3, 4, 5), (80, 20, 4), np.int32)
    assert (tensor.device, tensor.nbytes, len(tensor)) == ("rocm:1", 240, 3)
    assert repr(tensor) == "<pinwire.Tensor of int32, shape (3, 4, 5), on rocm:1>"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@isolated
def test_slices_are_numpys(device):
    @settings(max_examples=100)
    @given(key=basic_indices(VALUES.shape, allow_newaxis=True))
    def check(key):
        tensor = tensor_like(VALUES, device)
        part, expected = tensor[key], np.asarray(VALUES[key])
        np.testing.assert_array_equal(part.numpy(), expected, strict=True)
        assert part.nbytes == expected.nbytes
        if expected.size:
            assert part.address == tensor.address + 4 * int(expected.flat[0])
        if expected.ndim:
            np.testing.assert_array_equal(part[::-2].numpy(), expected[::-2], strict=True)

    use_the_cuda_double()
    check()


@pytest.mark.parametrize(
    ("key", "error", "wording"),
    [
        (3, IndexError, "index 3 is out of range for axis 0 of length 3"),
        ((0, -5), IndexError, "index -5 is out of range for axis 1"),
        ((0, 0, 0, 0), IndexError, "4 indices for a Tensor of 3 dimensions"),
        ((..., ...), IndexError, "only one"),
        ([0, 1], TypeError, "got list"),
        (np.array([0, 1]), TypeError, "got ndarray"),
        (True, TypeError, "got bool"),
        (slice(0, 2, 0), ValueError, "step cannot be zero"),
    ],
)
def test_a_bad_index(key, error, wording):
    with pytest.raises(error, match=wording):
        tensor_like(VALUES)[key]


def test_numpy_copies_and_asarray_views():
    tensor = tensor_like(VALUES)
    snapshot, duplicate = tensor.numpy(), np.array(tensor)
    np.asarray(tensor[1])[...] = -1
    assert (snapshot == VALUES).all() and (duplicate == VALUES).all()
    assert (tensor.numpy()[1] == -1).all()
    with pytest.raises(TypeError, match="cannot view memory on cuda:0"):
        np.asarray(tensor_like(VALUES, "cuda"))


def test_memory_lasts_until_the_last_slice_is_gone():
    tensor = tensor_like(VALUES, "cuda")
    blocks, part = tensor._array.backend.blocks, tensor[1:]
    del tensor
    assert len(blocks) == 1
    del part
    assert len(blocks) == 0


def test_an_address_cannot_be_made_up_or_pickled():
    with pytest.raises(TypeError, match="cannot be made directly"):
        pinwire.Tensor([1, 2])
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be pickled"):
            duplicate(tensor_like(VALUES))


def test_the_cuda_array_interface():
    tensor = tensor_like(VALUES, "cuda")
    assert tensor[1, :, ::2].__cuda_array_interface__ == {
        "version": 3,
        "shape": (4, 3),
        "typestr": "<i4",
        "data": (tensor.address + 80, False),
        "strides": (20, 8),
        "stream": None,
    }
    assert tensor.__cuda_array_interface__["strides"] is None
    assert tensor[:0].__cuda_array_interface__["data"] == (0, False)
    for other in (tensor_like(VALUES), tensor_like(VALUES.astype("bfloat16"), "cuda")):
        assert not hasattr(other, "__cuda_array_interface__")


@pytest.mark.parametrize("count", [12, 400_000])
def test_a_host_tensor_is_sent_and_received_into(wire, count):
    values = np.arange(count).astype("bfloat16")

    def peer(conn):
        conn.send({"part": tensor_like(values)[::-2]})
        np.testing.assert_array_equal(conn.recv().view("u2"), values[::-2].view("u2"))

    conn, child = wire.spawn(peer)
    target = tensor_like(np.zeros_like(values))
    assert conn.recv_into({"part": target[1::2]}).value["part"].address == target.address + 2
    assert (target.numpy()[1::2] == values[::-2]).all() and not target.numpy()[::2].any()
    conn.send(target[1::2])
    child.finish()
