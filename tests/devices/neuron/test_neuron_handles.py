"""Exchanging tensors with a program that runs models through libnrt."""

import ctypes
import gc

import numpy as np
import pytest
from support.doubles import Double, isolated
from support.neuron_user import User
from support.peers import PATIENCE
from support.stage import pattern

import pinwire
from pinwire.memory import from_handle


def carry(value, into=None):
    near, far = pinwire.pair()
    with near, far:
        request = far.irecv(device="neuron:0") if into is None else far.irecv_into(into)
        near.send(value, timeout=PATIENCE)
        return request.wait(PATIENCE)


def as_a_model_reads(handle):
    nrt, handle = User().nrt, ctypes.c_void_p(handle)
    data = ctypes.create_string_buffer(nrt.nrt_tensor_get_size(handle))
    assert not nrt.nrt_tensor_read(handle, data, ctypes.c_size_t(0), ctypes.c_size_t(len(data)))
    return data.raw


@isolated
def test_what_arrives_has_a_handle_for_exactly_its_bytes():
    double, data = Double("neuron"), pattern(300_006).reshape(6, -1)
    whole = carry(data)
    part = whole[2:4]
    assert whole.handle == whole.handle != part.handle
    assert as_a_model_reads(whole.handle) == data.tobytes()
    del whole
    assert as_a_model_reads(part.handle) == data[2:4].tobytes()
    for view in (part[:, ::2], part[:0]):
        with pytest.raises(ValueError, match="contiguous"):
            _ = view.handle
    del part, view
    gc.collect()
    assert (double.count("handles"), double.count("allocations")) == (0, 0)
    assert pinwire.memory.open_domain().allocate(8).handle is None


@pytest.mark.parametrize("size", [1000, 300_000])
@isolated
def test_a_models_tensor_is_sent_and_filled_and_stays_its_own(size):
    double, user = Double("neuron"), User()
    address = user.allocate(size)
    handle = user.tensors[address][0]
    user.write(address, pattern(size))
    tensor, again = from_handle(handle, size // 4, "int32"), from_handle(handle.value, 4, "u1")
    assert carry(tensor).numpy().tobytes() == pattern(size).tobytes()
    carry(pattern(size, 1).view(np.int32), tensor)
    assert again.numpy().tobytes() == pattern(size, 1)[:4].tobytes()
    del tensor, again
    gc.collect()
    assert user.read(address, size) == pattern(size, 1).tobytes()
    user.free(address)
    assert double.count("allocations") == 0


@isolated
def test_wrong_handles_and_shapes():
    Double("neuron")
    user, own = User(), pinwire.empty(8, "u1", device="neuron:0")
    handle = user.tensors[user.allocate(8)][0]
    for arguments, error, text in [
        ((handle, 3, "f4"), ValueError, "takes 12 bytes, and the tensor has 8"),
        ((ctypes.c_void_p(), 1, "u1"), ValueError, "NULL"),
        (("0x10", 1, "u1"), TypeError, "integer"),
        ((own.handle, 1, "u1"), ValueError, "shares its memory"),
    ]:
        with pytest.raises(error, match=text):
            from_handle(*arguments)
    with pytest.raises(pinwire.UnavailableError, match="no handles"):
        from_handle(handle, 1, "u1", device="cpu")


@pytest.mark.parametrize("how", ["batched", "refused", "missing"])
@isolated
def test_scattered_runs_are_batched(how):
    double = Double("neuron", "neuron-no-dmabuf" if how == "missing" else "")
    data = pattern(5000 * 8).reshape(-1, 8)
    halves = [pinwire.empty((2500, 16), "u1", device="neuron:0")[:, :8] for _ in range(2)]
    if how == "refused":
        double.fail("nrt_tensor_write_batch", 2)
    before = double.count("calls")
    carry([data[:2500], data[2500:]], halves)
    assert np.array_equal(np.concatenate([one.numpy() for one in halves]), data)
    batches = {"batched": 11, "refused": 11 + 1024, "missing": 10_000}[how]
    assert double.count("calls") - before == batches
