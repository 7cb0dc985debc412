"""PyTorch's tensors as NumPy arrays of the same bytes, and back."""

import importlib
from typing import Any

import numpy as np

from pinwire._codec.values import pickled_tensors
from pinwire._memory.array.ndarray import array_at

_BY_SIZE = {1: "u1", 2: "i2", 4: "i4", 8: "i8", 16: "c16"}


def is_copied(tensor: Any) -> bool:
    """False for the tensors that PyTorch's own reducer shares, takes apart or refuses."""
    if not (pickled_tensors.is_dense(tensor) and tensor.is_cpu) or tensor.is_shared():
        return False
    return bool(tensor.is_leaf or not tensor.requires_grad)


def to_array(tensor: Any) -> tuple[object, object]:
    """Returns the arguments of `from_array`. `Tensor.numpy` would make it unresizable for good."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, shape = np.dtype(_BY_SIZE[tensor.itemsize]), tuple(tensor.shape)
    if not tensor.numel():
        return np.empty(shape, dtype), tensor.dtype
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    last = sum((length - 1) * step for length, step in zip(shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise TypeError("a tensor's storage has been freed or shrunk")
    return array_at(tensor, tensor.data_ptr(), shape, strides, dtype), tensor.dtype


def from_array(array: Any, dtype: object) -> object:
    torch = importlib.import_module("torch")
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array).view(dtype)


def bytes_of(storage: Any) -> Any:
    return array_at(storage, storage.data_ptr(), (storage.nbytes(),), (1,), np.dtype("u1"))


def to_storage(array: Any) -> object:
    if not array.flags.writeable:  # a view, and PyTorch has no read-only tensors
        array = array_at(array, array.ctypes.data, array.shape, array.strides, array.dtype)
    return importlib.import_module("torch").from_numpy(array).untyped_storage()
