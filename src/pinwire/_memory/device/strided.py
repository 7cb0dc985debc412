"""Describes a strided array on any device, and copies between such arrays."""

import ctypes
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._devices.names import HOST
from pinwire._memory.array.ndarray import array_at
from pinwire._memory.device import copies
from pinwire._memory.device.backends import backend_for


class Strided(NamedTuple):
    backend: Backend
    owner: object  # keeps the memory alive
    address: int  # of the first element, which need not be the lowest
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        return self.backend.device == HOST

    @property
    def contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, c_strides(self.shape, self.dtype), strict=True)
        return not self.nbytes or all(n == 1 or stride == dense for n, stride, dense in axes)

    def bounds(self) -> tuple[int, int]:
        """Returns the address of the lowest byte, and the address just past the highest."""
        if not self.nbytes:
            return self.address, self.address
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(step for step in reach if step < 0)
        return low, low + sum(map(abs, reach)) + self.dtype.itemsize

    def recast(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Strided":
        """Views the same contiguous bytes with another shape and dtype."""
        return self._replace(shape=shape, strides=c_strides(shape, dtype), dtype=dtype)

    def host_view(self) -> np.ndarray[Any, Any]:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        return array_at(self.owner, self.address, self.shape, self.strides, self.dtype)


def c_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def allocate(backend: Backend, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Strided:
    nbytes = math.prod(shape) * dtype.itemsize
    address, owner = backend.allocate(nbytes) if nbytes else (0, None)
    return Strided(backend, owner, address, shape, c_strides(shape, dtype), dtype)


def borrow(backend: Backend, handle: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Strided:
    """Describes the memory behind a vendor's handle, which is an integer or a `c_void_p`."""
    if isinstance(handle, ctypes.c_void_p):
        handle = handle.value or 0
    if not 0 < operator.index(handle) < 1 << 64:
        raise ValueError(f"a handle is a pointer that is not NULL; got {handle}")
    address, size, owner = backend.borrow(operator.index(handle))
    array = Strided(backend, owner, address, shape, c_strides(shape, dtype), dtype)
    if array.nbytes > size:
        raise ValueError(
            f"{shape} of {dtype} takes {array.nbytes} bytes, and the tensor has {size}"
        )
    return array


def host_copy(source: Strided) -> Strided:
    """Copies to private host memory in C order. The result's owner is the new NumPy array."""
    target = _scratch(source)
    copy(target, source)
    return target


def copy(target: Strided, source: Strided) -> None:
    """Copies between arrays of equal shape and item size, which may overlap.

    It first waits for all the work that is queued on both devices.
    """
    if not source.nbytes:
        return
    for side in {source.backend, target.backend}:
        side.check()
        side.wait_for_stream(None, None)
    if _may_overlap(target, source):
        source = host_copy(source)
    devices = {side.backend for side in (target, source) if not side.on_host}
    if target.contiguous and source.contiguous and len(devices) < 2:
        backend = source.backend if target.on_host else target.backend
        backend.copy(target.address, source.address, source.nbytes)
    elif devices:
        copies.copy(target, source)
    else:
        np.copyto(_bits(target), _bits(source))


def _scratch(like: Strided) -> Strided:
    array = np.empty(like.shape, like.dtype)
    strides = c_strides(like.shape, like.dtype)
    return Strided(backend_for(HOST), array, array.ctypes.data, like.shape, strides, like.dtype)


def _may_overlap(first: Strided, second: Strided) -> bool:
    (low, high), (other_low, other_high) = first.bounds(), second.bounds()
    return first.backend is second.backend and low < other_high and other_low < high


def _bits(array: Strided) -> np.ndarray[Any, Any]:
    """A view that NumPy copies bit for bit, padding included."""
    size = array.dtype.itemsize
    dtype = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return array._replace(dtype=dtype).host_view()
