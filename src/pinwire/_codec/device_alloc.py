"""Allocates device memory for a message's new arrays, and uploads what arrived on the host."""

import cython
from cython import address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec.header import (
    ArrayInfo,
    ArrayTable,
    dtype_of,
    read_table,
    shape_of,
)
from cython.cimports.pinwire._codec.scatter_plan import ScatterPlan
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import copiers
from cython.cimports.pinwire._memory.device.copiers import DeviceId
from cython.cimports.pinwire._memory.host.imported import pieces_of
from cython.cimports.pinwire._memory.inspection import CUPY, JAX, TORCH
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer

from pinwire._memory.array import frameworks
from pinwire._memory.device import placement, registry
from pinwire._memory.device.allocators import Request
from pinwire._util.interrupts import reraise_interrupt

FRAMEWORKS = {
    cast(cython.int, TORCH): "torch",
    cast(cython.int, JAX): "jax",
    cast(cython.int, CUPY): "cupy",
}


def wanted_entries(plan: ScatterPlan) -> bytes:
    """Returns a flag for each entry, which is set for a new array that may belong on a device."""
    flags = PyBytes_FromStringAndSize(cython.NULL, plan.message.count + 2)
    for number in range(plan.message.count):
        PyBytes_AS_STRING(flags)[number] = plan.wants_device(number)
    return flags


def requests_in(header: bytes, wanted: bytes, device: cython.int) -> dict:
    """Returns the device allocations that the wanted entries need, by entry number.

    It parses its own copy of the header, since the message may be withdrawn meanwhile.
    """
    table = cython.declare(ArrayTable)
    memset(address(table), 0, sizeof(ArrayTable))
    requests = {}
    try:
        if read_table(address(table), header, len(header)):
            raise MemoryError(f"cannot allocate a table for {len(wanted)} arrays")
        for number in range(table.count):
            leaf: pointer[ArrayInfo] = table.leaves + number
            if not wanted[number]:
                continue
            framework = FRAMEWORKS.get(leaf.array_header.kind, "")
            if device > 0:
                backend = registry.by_index[device].backend
            elif framework in ("torch", "jax") and not frameworks.has_gpus(framework):
                continue
            else:
                backend = placement.default_for(cast(p_char, leaf.device_id)[: sizeof(DeviceId)])
            try:
                if backend is not None:
                    requests[number] = Request(backend, shape_of(leaf), dtype_of(leaf), framework)
            except ValueError as error:
                reraise_interrupt(error)
                continue  # unpacking meets the same error, and reports it
    finally:
        free_buffer(address(table.memory))
    return requests


def list_pieces(made: dict, count: size_t, buffer: pointer[Buffer]) -> cython.int:
    """Appends a piece for each entry: its device array in `made`, or else an empty host piece."""
    pieces = cast(pointer[Piece], extend_or_raise(buffer, count * sizeof(Piece)))
    memset(pieces, 0, count * sizeof(Piece))
    number: size_t
    for number, on_device in made.items():
        layout.set_flat(
            pieces + number, cast(p_char, cast(uintptr_t, on_device.address)), on_device.nbytes
        )
        pieces[number].device = registry.register_backend(on_device.backend).number
    return 0


def sender_devices(plan: ScatterPlan) -> set:
    """Returns the ids of the sender's devices whose arrays arrived in host memory."""
    device_ids = set()
    for number in range(plan.message.count):
        device_id = plan.message.leaves[number].device_id
        if device_id != cython.NULL and not plan.pieces[number + 1].device:
            device_ids.add(cast(p_char, device_id)[: sizeof(DeviceId)])
    return device_ids


def finish(plan: ScatterPlan, gdrcopy: bint) -> cython.int:
    """Does the copies that remain after a receive that involves a device."""
    if plan.direct and not plan.message.is_structure and not plan.message.views:
        return 0  # the only array has arrived in its final place
    count: size_t = plan.message.count
    given = cast(pointer[Piece], plan.given.data)
    copier = copiers.borrow(gdrcopy)
    if plan.has_given:
        copier.prepare_for(given, count)
    if plan.fits:
        copier.prepare_for(plan.target_pieces, plan.target.count)
        copier.prepare_for(plan.pieces, count + 1)
    with cython.nogil:
        for number in range(count):
            view = plan.message.leaves[number].view
            if plan.is_given(number) and view >= 0:
                copier.copy_piece(given + number, pieces_of(plan.views) + view)
            elif plan.is_given(number) and not plan.direct:
                copier.copy_piece(given + number, plan.pieces + number + 1)
        if plan.fits:
            plan.copy_rest(copier)
    return copiers.conclude(copier)


def download(piece: pointer[Piece], flat: p_char) -> cython.int:
    target = cython.declare(Piece)
    layout.set_flat(address(target), flat, piece.nbytes)
    copier = copiers.borrow()
    copier.prepare(piece.device)
    with cython.nogil:
        copier.copy_piece(address(target), piece)
    return copiers.conclude(copier)
