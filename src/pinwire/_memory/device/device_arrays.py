"""Finds the allocations that hold a device array, and the streams that may still be using it.

The text of a ValueError is a noun phrase, such as "an array with the shape ...", which the caller
puts into its own message.
"""

from __future__ import annotations

import struct
import time

import cython
from cython import address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._devices.engine import Event
from cython.cimports.pinwire._memory.array.layout import overflows
from cython.cimports.pinwire._memory.device.device_arrays import MAX_REMEMBERED, UNSHARED

from pinwire._devices.names import Device
from pinwire._memory.array.interfaces import EVERY_STREAM, NO_STREAM
from pinwire._memory.device import backends, registry

MIN_WAIT = 0.002  # seconds; even an idle stream takes a moment to report that it is idle
RECORD = struct.Struct("24sQQQII64s")  # `DeviceAllocation` in rndv/source_map.pxd
SEGMENT = struct.Struct("QQ")  # the start of `Chunk` in peer_memory.pxd
LARGEST = cython.declare(int64_t, 2**62)

by_kind = cython.declare(dict, {})


@cython.final
@cython.cclass
class KnownAllocation:
    def export(self) -> bytes:
        """Returns the packed record that a peer needs in order to map the allocation."""
        if self.record is None:
            handle = self.accelerator.backend.export_ipc(self.allocation)
            self.is_shared = handle is not None
            self.record = record_of(self.accelerator, self.allocation, handle, False)
        return self.record


@cython.final
@cython.cclass
class Allocations:
    def __init__(self, kind: str) -> None:
        self.kind, self.runtime = kind, backends.runtime_for(kind)
        self.locator, self.by_generation, self.by_extent = self.runtime.locator, {}, {}

    def find(self, addr: uint64_t, structure: uint64_t) -> KnownAllocation:
        """Returns the allocation at an address, or None if it is not this kind of device memory.

        `structure` numbers the object being sent or received, and is 0 if there is none. Its
        earlier arrays keep their allocations alive, so the driver is not asked about those again.
        """
        if not structure:
            return self.look_up(addr)
        if structure != self.structure:
            self.recent, self.structure = [], structure
        recent = self.recent
        low: cython.Py_ssize_t = 0
        high: cython.Py_ssize_t = len(recent)
        while low < high:
            middle: cython.Py_ssize_t = (low + high) // 2
            found = cast(KnownAllocation, recent[middle])
            if addr < found.base:
                high = middle
            elif addr >= found.end:
                low = middle + 1
            else:
                return found
        found = self.look_up(addr)
        if found is not None:
            recent.insert(low, found)
        return found

    def look_up(self, addr: uint64_t) -> KnownAllocation:
        generation: uint64_t = 0 if self.locator is None else self.locator.generation_at(addr)
        found: KnownAllocation = self.by_generation.get(generation)
        if found is None or not found.base <= addr < found.end:
            return self.ask_driver(addr)
        return found

    def ask_driver(self, addr: uint64_t) -> KnownAllocation:
        number = self.runtime.device_of(addr) if addr else None
        managed = self.runtime.find_managed(addr) if addr and number is None else None
        if managed is not None:
            number, allocation = managed
        if number is None:
            return None
        backend = backends.backend_for(Device(self.kind, number))
        if managed is None:
            allocation = backend.find(addr)
        if allocation is None:
            return None
        if len(self.by_extent) >= MAX_REMEMBERED:
            self.by_generation, self.by_extent = {}, {}
        found: KnownAllocation = KnownAllocation.__new__(KnownAllocation)
        found.accelerator, found.allocation = registry.register_backend(backend), allocation
        found.base, found.end = allocation.base, allocation.base + allocation.length
        found.is_chunk, found.context = allocation.is_chunk, allocation.context
        found = self.by_extent.setdefault((number, allocation), found)
        if allocation.generation:
            self.by_generation[allocation.generation] = found
        return found


@cython.final
@cython.no_gc  # otherwise a large model's many arrays would trigger the cycle collector
@cython.cclass
class DeviceArray:
    """Keeps a device array's memory alive."""


def locate(
    kind: str,
    number: object,
    start: uint64_t,
    itemsize: int64_t,
    ndim: cython.int,
    shape: pointer[int64_t],
    strides: pointer[int64_t],
    structure: uint64_t,
) -> DeviceArray:
    """Finds the array's allocation, and checks that the array lies within it.

    `number` names the device, and is used only for an empty array, which has no address.
    """
    allocations: Allocations = by_kind.get(kind)
    if allocations is None:
        allocations = by_kind[kind] = Allocations(kind)
    nbytes: int64_t = max(itemsize, 1)
    empty: bint = itemsize == 0
    for axis in range(ndim):
        empty |= shape[axis] == 0
        if overflows(nbytes, shape[axis] or 1, address(nbytes)) or not 0 < nbytes < LARGEST:
            lengths = tuple([shape[index] for index in range(ndim)])
            fault = "negative" if shape[axis] < 0 else "too large"
            raise ValueError(f"an array with the shape {lengths}, which is {fault}")
    array: DeviceArray = DeviceArray.__new__(DeviceArray)
    if empty:
        array.accelerator = registry.register_backend(backends.backend_for(Device(kind, number)))
        return array
    first = array.first = allocations.find(start, structure)
    if first is None:
        backends.backend_for(Device(kind, 0))  # raises a clearer error in a forked child
        cause = f"is not {kind} memory"
        if kind == "neuron":
            cause = "is not a pinwire.Tensor, and libnrt reads a tensor only by its handle"
        raise ValueError(f"an array at {cast(object, start):#x}, which is freed or {cause}")
    array.accelerator = first.accelerator
    # Each axis uses up some of the room before or after the first item.
    before: int64_t = start - first.base
    after: int64_t = first.end - start - itemsize
    reach: int64_t = 0
    for axis in range(ndim):
        if before < 0 or after < 0 or overflows(shape[axis] - 1, strides[axis], address(reach)):
            after = -1
        elif reach < 0:
            before += reach
        else:
            after -= reach
    if before < 0 or after < 0:
        reaches = [cast(object, shape[axis] - 1) * strides[axis] for axis in range(ndim)]
        low = sum([min(one, 0) for one in reaches], cast(object, start))
        high = sum([max(one, 0) for one in reaches], cast(object, start)) + itemsize
        array.chunks = chunks_between(allocations, first, low, high, structure)
    return array


@cython.cfunc
def chunks_between(
    allocations: Allocations, first: KnownAllocation, low: object, high: object, structure: uint64_t
) -> list:
    """Returns the chunks from `low` to `high`, or raises ValueError.

    An array may span chunks of one mapped range, but not separate allocations that are adjacent.
    """
    chunks = []
    reached = low
    while reached < high:
        may_cross: bint = first.is_chunk and 0 < reached < 2**64
        found: KnownAllocation = allocations.find(reached, structure) if may_cross else None
        if found is None or not found.is_chunk or found.accelerator is not first.accelerator:
            raise ValueError(
                f"an array from {low:#x} to {high:#x}, which passes the end of its allocation "
                f"on {first.accelerator.backend.device}"
            )
        chunks.append(found)
        reached = found.end
    return chunks


@cython.cfunc
def streams_of(arrays: list) -> list:
    """Returns (accelerator, stream, context) for each stream that the device arrays use."""
    found = {}
    last: DeviceArray = None
    for value in arrays:
        if type(value) is not DeviceArray:
            continue
        array = cast(DeviceArray, value)
        if array.first is None or (
            last is not None
            and array.stream is last.stream
            and array.accelerator is last.accelerator
            and array.first.context == last.first.context
        ):
            continue
        last = array
        found[array.accelerator.number, array.stream, array.first.context] = array.accelerator
    streams = []
    for (number, stream, context), accelerator in found.items():
        if stream is EVERY_STREAM or (number, EVERY_STREAM, context) not in found:
            named = stream(accelerator.backend) if callable(stream) else stream
            if named != NO_STREAM:
                streams.append((accelerator, named, context))
    return streams


def wait_for_streams(arrays: list, timeout: object) -> cython.int:
    """Waits for the work that is queued for these arrays."""
    end = None if timeout is None else time.monotonic() + timeout
    for accelerator, stream, context in streams_of(arrays):
        left = None if end is None else max(end - time.monotonic(), MIN_WAIT)
        accelerator.backend.wait_for_stream(stream, left, context)
    return 0


def record_events(arrays: list) -> Event:
    """Returns a chain of events for the work queued for these arrays, or None if there is none."""
    chain: Event = None
    for accelerator, stream, context in streams_of(arrays):
        chain = record_event(accelerator, stream, context, chain)
    return chain


def record_event(accelerator: object, stream: object, context: uint64_t, others: Event) -> Event:
    """Adds an event to a chain, unless the stream is idle."""
    event: Event = accelerator.backend.record_event(stream, context)
    if event is None:
        return others
    event.device, event.next = accelerator.number, others
    return event


def record_of(accelerator: object, allocation: object, handle: object, is_staging: bint) -> bytes:
    size = cast(cython.int, UNSHARED) if handle is None else len(handle)
    base, length, generation = allocation[:3]
    handle = handle or SEGMENT.pack(*allocation.segment)
    return RECORD.pack(accelerator.device_id, base, length, generation, size, is_staging, handle)


def records_of(arrays: list) -> bytes:
    """Packs a record for each allocation of the device arrays, sorted by device and address."""
    found = {}
    last: KnownAllocation = None
    known: KnownAllocation
    for value in arrays:
        if type(value) is not DeviceArray:
            continue
        array = cast(DeviceArray, value)
        if array.first is not None and (array.first is not last or array.chunks is not None):
            last = array.first
            for known in array.chunks or [array.first]:
                found[known.accelerator.number, known.base] = known.export()
    return b"".join([found[key] for key in sorted(found)])


def needing_staging(arrays: list, in_rows: bint) -> list:
    """Returns the devices whose arrays need a staging buffer.

    Those are arrays that a peer cannot map, and strided ones that span several segments. Call
    `records_of` first, since it finds out which allocations can be shared.
    """
    found = {}
    chunk: KnownAllocation
    for value in arrays:
        if type(value) is not DeviceArray or cast(DeviceArray, value).first is None:
            continue
        array = cast(DeviceArray, value)
        staged: bint = not array.first.is_shared
        if array.chunks is not None:
            is_strided: bint = in_rows or not array.contiguous
            segment = array.first.allocation.segment
            for chunk in array.chunks:
                staged |= not chunk.is_shared
                staged |= is_strided and chunk.allocation.segment != segment
        if staged:
            found[array.accelerator.number] = array.accelerator
    return [one for one in found.values() if one.backend.capabilities().ipc]
