"""Gives the new arrays of a message device memory, and uploads what had to land on the host."""

import cython
from cython import address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec.header import Leaf, Table, dtype_of, read_table, shape_of
from cython.cimports.pinwire._codec.scatter_plan import Landing
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import copiers
from cython.cimports.pinwire._memory.device.copiers import Home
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


def wanted_entries(landing: Landing) -> bytes:
    """A flag for each entry, which is set for a new array that may belong on a device."""
    flags = PyBytes_FromStringAndSize(cython.NULL, landing.message.count + 2)
    for number in range(landing.message.count):
        PyBytes_AS_STRING(flags)[number] = landing.wants_device(number)
    return flags


def requests_in(meta: bytes, wanted: bytes, device: cython.int) -> dict:
    """Takes its own copy of the table, since the message may be withdrawn meanwhile."""
    table = cython.declare(Table)
    memset(address(table), 0, sizeof(Table))
    requests = {}
    try:
        if read_table(address(table), meta, len(meta)):
            raise MemoryError(f"cannot allocate a table for {len(wanted)} arrays")
        for number in range(table.count):
            leaf: pointer[Leaf] = table.leaves + number
            if not wanted[number]:
                continue
            framework = FRAMEWORKS.get(leaf.form.kind, "")
            if device > 0:
                backend = registry.by_index[device].backend
            elif framework in ("torch", "jax") and not frameworks.has_gpus(framework):
                continue
            else:
                backend = placement.default_for(cast(p_char, leaf.home)[: sizeof(Home)])
            try:
                if backend is not None:
                    requests[number] = Request(backend, shape_of(leaf), dtype_of(leaf), framework)
            except ValueError as error:
                reraise_interrupt(error)
                continue  # unpacking finds the fault again, and reports it
    finally:
        free_buffer(address(table.memory))
    return requests


def list_pieces(made: dict, count: size_t, buffer: pointer[Buffer]) -> cython.int:
    """A piece for each entry, which is on the host unless it was made."""
    pieces = cast(pointer[Piece], extend_or_raise(buffer, count * sizeof(Piece)))
    memset(pieces, 0, count * sizeof(Piece))
    number: size_t
    for number, placed in made.items():
        layout.set_flat(
            pieces + number, cast(p_char, cast(uintptr_t, placed.address)), placed.nbytes
        )
        pieces[number].device = registry.enlist(placed.backend).number
    return 0


def homes_of(landing: Landing) -> set:
    """The sender's devices that had arrays which landed in host memory."""
    homes = set()
    for number in range(landing.message.count):
        home = landing.message.leaves[number].home
        if home != cython.NULL and not landing.pieces[number + 1].device:
            homes.add(cast(p_char, home)[: sizeof(Home)])
    return homes


def finish(landing: Landing, gdrcopy: bint) -> cython.int:
    """The last step of a receive that involves a device."""
    if landing.direct and not landing.message.is_structure and not landing.message.views:
        return 0  # the one array has landed where it belongs
    count: size_t = landing.message.count
    given = cast(pointer[Piece], landing.given.data)
    fleet = copiers.borrow(gdrcopy)
    if landing.has_given:
        fleet.prepare_for(given, count)
    if landing.fits:
        fleet.prepare_for(landing.target_pieces, landing.target.count)
        fleet.prepare_for(landing.pieces, count + 1)
    with cython.nogil:
        for number in range(count):
            view = landing.message.leaves[number].view
            if landing.is_given(number) and view >= 0:
                fleet.copy_piece(given + number, pieces_of(landing.views) + view)
            elif landing.is_given(number) and not landing.direct:
                fleet.copy_piece(given + number, landing.pieces + number + 1)
        if landing.fits:
            landing.copy_rest(fleet)
    return copiers.conclude(fleet)


def download(piece: pointer[Piece], flat: p_char) -> cython.int:
    target = cython.declare(Piece)
    layout.set_flat(address(target), flat, piece.nbytes)
    fleet = copiers.borrow()
    fleet.prepare(piece.device)
    with cython.nogil:
        fleet.copy_piece(address(target), piece)
    return copiers.conclude(fleet)
