"""Tensors of any dtype, on any device."""

import numpy as np

from pinwire._memory import operands, placed
from pinwire._memory.backends import backend_for
from pinwire._memory.tensor import tensor_of


def tensor_like(array, device="cpu"):
    """It holds a copy of the array's values."""
    if device == "cpu":  # private memory, which is freed at once, and aligned as JAX needs
        block = np.empty(array.nbytes + 64, np.uint8)
        start = block.ctypes.data + -block.ctypes.data % 64
        strides = placed.c_strides(array.shape, array.dtype)
        target = placed.Placed(backend_for(device), block, start, array.shape, strides, array.dtype)
    else:
        target = placed.allocate(backend_for(device), array.shape, array.dtype)
    placed.copy(target, operands.operand(array, "array", in_place=False).placed)
    return tensor_of(target)
