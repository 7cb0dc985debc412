"""Converts the arrays that users pass to a domain, from any library, to `Strided` operands."""

from typing import NamedTuple

import numpy as np

from pinwire._devices.names import HOST
from pinwire._memory import addresses
from pinwire._memory.array import frameworks
from pinwire._memory.device import strided
from pinwire._memory.device.backends import backend_for, loaded
from pinwire._memory.device.device_arrays import DeviceArray
from pinwire._memory.device.strided import Strided
from pinwire._memory.device.tensor import Tensor
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import MismatchError


class Operand(NamedTuple):
    array: Strided
    writable: bool
    plain: bool  # untyped bytes, which match any dtype and shape of the same size

    def __str__(self) -> str:
        array = self.array
        if self.plain:
            return f"{array.nbytes} plain bytes"
        return f"{array.dtype} of shape {array.shape} ({array.nbytes} bytes)"


class Location(NamedTuple):
    """A device, and the `base` and `length` of the whole allocation, or None where unknown."""

    device: str
    base: int | None = None
    length: int | None = None


def operand(value: object, name: str, *, in_place: bool) -> Operand:
    """Describes an array. With `in_place`, the result is always its own memory, never a copy."""
    if isinstance(value, Tensor):
        value._array.backend.check()
        return Operand(value._array, True, len(value.shape) == 1 and value.dtype == np.uint8)
    try:
        found = addresses.describe(value, in_place)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be an array of plain data; got {error}") from None
    if found is None:
        raise TypeError(f"{name} must be an array or a buffer; got {type(value).__name__}")
    owner, address, shape, strides, dtype, writable, plain = found
    if isinstance(owner, DeviceArray):
        backend = owner.accelerator.backend
        return Operand(Strided(backend, owner, address, shape, strides, dtype), writable, False)
    array = Strided(backend_for(HOST), owner, address, shape, strides, dtype)
    return Operand(array, writable, plain)


def copy(dst: object, target: Operand, source: Operand) -> None:
    """Checks that the operands match, then copies. `dst` is the user's value for `target`."""
    to, origin = target.array, source.array
    if not target.writable:
        raise ValueError(f"dst is a read-only {type(dst).__name__}")
    if to.nbytes and any(n > 1 and not step for n, step in zip(to.shape, to.strides, strict=True)):
        raise ValueError("dst is broadcast: several of its elements are the same memory")
    if (to.shape, to.dtype) != (origin.shape, origin.dtype):
        if not (target.plain or source.plain) or to.nbytes != origin.nbytes:
            raise MismatchError(f"dst is {target}, but src is {source}")
        if to.contiguous:
            to = to.recast(origin.shape, origin.dtype)
        else:
            origin = origin if origin.contiguous else strided.host_copy(origin)
            origin = origin.recast(to.shape, to.dtype)
    strided.copy(to, origin)
    if frameworks.is_instance(dst, "torch", "Tensor"):
        frameworks.mark_written([dst])


def query(array_or_address: object) -> Location:
    """Which device an array or an address is on, and the allocation that holds it."""
    if isinstance(array_or_address, int | np.integer) and not isinstance(array_or_address, bool):
        address, backend = int(array_or_address), backend_for(HOST)
        if not 0 <= address < 2**64:
            raise ValueError(f"an address is from 0 to 2**64 - 1; got {address}")
        candidates = list(loaded.values())
    else:
        array = operand(array_or_address, "anything but an address", in_place=True).array
        address, backend = array.address, array.backend
        candidates = [backend]
    for candidate in candidates:
        if (found := candidate.find(address)) is not None:
            return Location(str(candidate.device), found.base, found.length)
    return Location(str(backend.device))
