"""Tensors of any dtype, on any device."""

import numpy as np

from pinwire._memory.device import strided
from pinwire._memory.device.backends import backend_for
from pinwire._memory.device.tensor import tensor_of
from pinwire._memory.domain import operands


def tensor_like(array, device="cpu"):
    """It holds a copy of the array's values."""
    if device == "cpu":  # private memory, which is freed at once, and aligned as JAX needs
        block = np.empty(array.nbytes + 64, np.uint8)
        start = block.ctypes.data + -block.ctypes.data % 64
        strides = strided.c_strides(array.shape, array.dtype)
        target = strided.Strided(
            backend_for(device), block, start, array.shape, strides, array.dtype
        )
    else:
        target = strided.allocate(backend_for(device), array.shape, array.dtype)
    strided.copy(target, operands.operand(array, "array", in_place=False).array)
    return tensor_of(target)
