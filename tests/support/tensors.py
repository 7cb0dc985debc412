"""Tensors of any dtype, on any device."""

from pinwire._memory import operands, placed
from pinwire._memory.backends import backend_for
from pinwire._memory.tensor import tensor_of


def tensor_like(array, device="cpu"):
    """It holds a copy of the array's values."""
    target = placed.allocate(backend_for(device), array.shape, array.dtype)
    placed.copy(target, operands.operand(array, "array", in_place=False).placed)
    return tensor_of(target)
