"""Finds where the bytes of a device array lie, and which stream may still be using them.

A TypeError's or a ValueError's text says what the value is, as a noun.
"""

import math
import operator
import struct
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pinwire._devices.backend import Allocation, Backend
from pinwire._devices.names import DEFAULT_STREAMS, Device
from pinwire._memory import accelerators, backends
from pinwire._memory.accelerators import Accelerator
from pinwire._memory.placed import Placed, c_strides

EVERY_STREAM = None
NO_STREAM = -1
LEAST_WAIT = 0.002  # seconds: even an idle stream takes a moment to say so
UNSHARED = 255  # in place of a handle's size
_RECORD = struct.Struct("24sQQQII64s")  # `Record` in charts.pxd


class DeviceArray(NamedTuple):
    placed: Placed
    accelerator: Accelerator
    writable: bool
    stream: int | None
    allocations: tuple[Allocation, ...]


def locate(
    kind: str,
    owner: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    writable: bool,
    stream: int | None,
    number: int = 0,
) -> DeviceArray:
    """Asks the driver whose memory it is. `number` counts only for an empty array."""
    runtime = backends.runtime_for(kind)
    shape = tuple(shape)
    steps = c_strides(shape, dtype) if strides is None else tuple(strides)
    if len(steps) != len(shape) or any(length < 0 for length in shape):
        raise ValueError(f"an array with the shape {shape} and the strides {steps}")
    if math.prod(length or 1 for length in shape) * max(dtype.itemsize, 1) >= 2**62:
        raise ValueError(f"an array with the shape {shape}, which is too large")
    if 0 in shape or not dtype.itemsize:
        address = 0
    else:
        found = runtime.device_of(address) if 0 < address < 2**64 else None
        if found is None:
            backends.backend_for(Device(kind, 0))  # which says so if this is a forked child
            cause = f"is not {kind} memory"
            if kind == "neuron":
                cause = "is not from pinwire.empty, and libnrt reads a tensor only by its handle"
            raise ValueError(f"an array at {address:#x}, which is freed or {cause}")
        number = found
    backend = backends.backend_for(Device(kind, number))
    return from_placed(Placed(backend, owner, address, shape, steps, dtype), writable, stream)


def from_placed(placed: Placed, writable: bool, stream: int | None) -> DeviceArray:
    backend = placed.backend
    backend.check()
    low, high = placed.bounds()
    allocations: list[Allocation] = []
    reached = low
    while reached < high:
        found = backend.find(reached) if 0 < reached < 2**64 else None
        # Only chunks of one mapped range may be crossed. Whole allocations are mere neighbours.
        if found is None or (allocations and not (found.is_chunk and allocations[-1].is_chunk)):
            raise ValueError(
                f"an array from {low:#x} to {high:#x}, which passes the end of its allocation "
                f"on {backend.device}"
            )
        allocations.append(found)
        reached = found.base + found.length
    return DeviceArray(placed, accelerators.enlist(backend), writable, stream, tuple(allocations))


def from_torch(
    tensor: Any, owner: object, strides: Sequence[int], dtype: np.dtype[Any], writable: bool
) -> DeviceArray:
    torch = sys.modules["torch"]
    kind = "rocm" if torch.version.hip else "cuda"
    stream = torch.cuda.current_stream(tensor.device).cuda_stream or DEFAULT_STREAMS[kind]
    address, number = tensor.data_ptr(), tensor.device.index or 0
    return locate(kind, owner, address, tensor.shape, strides, dtype, writable, stream, number)


def from_interface(array: Any) -> DeviceArray:
    """By the CUDA array interface, which names a stream only from version 3 on."""
    try:
        fields = dict(array.__cuda_array_interface__)
        address, read_only = fields["data"]
        address, *shape = map(operator.index, (address, *fields["shape"]))
        strides = fields.get("strides")
        strides = None if strides is None else [operator.index(step) for step in strides]
        named = [field for field in fields.get("descr") or () if field[0]]
        dtype = np.dtype(fields["descr"] if named else fields["typestr"])
        stream = fields.get("stream") if fields["version"] >= 3 else EVERY_STREAM
        stream = None if stream is None else operator.index(stream)
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"an object with a faulty __cuda_array_interface__ ({error!r})") from None
    if fields.get("mask") is not None:
        raise TypeError("a masked CUDA array")
    if stream is not None and not 0 < stream < 2**64:
        raise TypeError(f"a CUDA array on the stream {stream}, which its interface forbids")
    if stream is None and fields["version"] >= 3:
        stream = NO_STREAM
    return locate("cuda", array, address, shape, strides, dtype, not read_only, stream)


def follow_streams(arrays: Iterable[object], timeout: float | None) -> None:
    """Waits for the work that was queued for these arrays. Other values are passed over."""
    streams: dict[Backend, set[int | None]] = {}
    for array in arrays:
        if type(array) is DeviceArray and array.stream != NO_STREAM and array.allocations:
            streams.setdefault(array.placed.backend, set()).add(array.stream)
    start = time.monotonic()
    for backend, found in streams.items():
        for stream in [EVERY_STREAM] if EVERY_STREAM in found else found:
            left = None if timeout is None else max(start + timeout - time.monotonic(), LEAST_WAIT)
            backend.wait_for_stream(stream, left)


def record_of(accelerator: Accelerator, allocation: Allocation, is_staging: bool = False) -> bytes:
    """What a peer needs in order to map the allocation."""
    handle = accelerator.backend.export_ipc(allocation)
    size = UNSHARED if handle is None else len(handle)
    base, length, generation = allocation[:3]
    return _RECORD.pack(accelerator.home, base, length, generation, size, is_staging, handle or b"")


def records_of(arrays: Iterable[object]) -> bytes:
    """A record for each allocation of the device arrays, by device and address."""
    found = {
        (array.accelerator.number, allocation)
        for array in arrays
        if type(array) is DeviceArray
        for allocation in array.allocations
    }
    known = accelerators.by_index
    return b"".join([record_of(known[index], allocation) for index, allocation in sorted(found)])


def needing_staging(arrays: Iterable[object], in_rows: bool) -> list[Accelerator]:
    """The devices with arrays that a peer cannot map, or that cannot be cut at their chunks."""
    found = {}
    for array in arrays:
        if type(array) is DeviceArray:
            backend, chunks = array.placed.backend, array.allocations
            tangled = len(chunks) > 1 and (in_rows or not array.placed.contiguous)
            if tangled or any(backend.export_ipc(chunk) is None for chunk in chunks):
                found[backend] = array.accelerator
    return [accelerator for backend, accelerator in found.items() if backend.capabilities().ipc]
