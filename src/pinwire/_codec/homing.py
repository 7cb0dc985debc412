"""Gives the new arrays of a message device memory, and uploads what had to land on the host."""

import cython
from cython import address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._codec.landing import Landing
from cython.cimports.pinwire._codec.table import Leaf, Table, dtype_of, read_table, shape_of
from cython.cimports.pinwire._memory import ferries, layout
from cython.cimports.pinwire._memory.borrowing import pieces_of
from cython.cimports.pinwire._memory.buffers import Buffer, extend_or_raise, free_buffer
from cython.cimports.pinwire._memory.ferries import Fleet, Home
from cython.cimports.pinwire._memory.layout import Piece
from cython.cimports.pinwire._memory.views import JAX, TORCH

from pinwire._memory import accelerators, frameworks, placement

FRAMEWORKS = {cast(cython.int, TORCH): "torch", cast(cython.int, JAX): "jax"}


def wanted_entries(landing: Landing, late: bint) -> bytes:
    """A flag for each entry that may belong on a device: those that land there, or the `late`."""
    flags = PyBytes_FromStringAndSize(cython.NULL, landing.message.count + 2)
    for number in range(landing.message.count):
        leaf: pointer[Leaf] = landing.message.leaves + number
        lands: bint = landing.direct and leaf.view < 0
        PyBytes_AS_STRING(flags)[number] = landing.wants_device(number) and lands != late
    return flags


def allocate(meta: bytes, wanted: bytes, device: cython.int) -> dict:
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
            if device > 0:
                backend = accelerators.by_index[device].backend
            elif leaf.form.kind in FRAMEWORKS and not frameworks.has_gpus(
                FRAMEWORKS[leaf.form.kind]
            ):
                continue
            else:
                backend = placement.default_for(cast(p_char, leaf.home)[: sizeof(Home)])
            try:
                if backend is not None:
                    requests[number] = backend, shape_of(leaf), dtype_of(leaf)
            except ValueError:
                continue  # unpacking finds the fault again, and reports it
    finally:
        free_buffer(address(table.memory))
    return placement.recycler.allocate(requests) if requests else {}


def list_pieces(made: dict, count: size_t, fleet: Fleet, buffer: pointer[Buffer]) -> cython.int:
    """A piece for each entry, which is on the host unless it was made. Prepares the fleet."""
    pieces = cast(pointer[Piece], extend_or_raise(buffer, count * sizeof(Piece)))
    memset(pieces, 0, count * sizeof(Piece))
    number: size_t
    for number, placed in made.items():
        layout.set_flat(
            pieces + number, cast(p_char, cast(uintptr_t, placed.address)), placed.nbytes
        )
        pieces[number].device = accelerators.enlist(placed.backend).number
    return fleet.prepare_for(pieces, count)


def finish(landing: Landing, table: bytes) -> cython.int:
    """The last step of a receive that involves a device."""
    count: size_t = landing.message.count
    made = allocate(table, wanted_entries(landing, True), landing.device)
    buffer = Buffer(cython.NULL, 0, 0)
    fleet = ferries.borrow()
    try:
        list_pieces(made, count, fleet, address(buffer))
        if landing.fits:
            fleet.prepare_for(landing.target_pieces, landing.target.count)
            fleet.prepare_for(landing.pieces, count + 1)
        with cython.nogil:
            for number in range(count):
                piece: pointer[Piece] = cast(pointer[Piece], buffer.data) + number
                view = landing.message.leaves[number].view
                if piece.device:
                    fleet.copy_piece(
                        piece,
                        landing.pieces + number + 1
                        if view < 0
                        else pieces_of(landing.views) + view,
                    )
            if landing.fits:
                landing.copy_rest(fleet)
        ferries.conclude(fleet)
    finally:
        free_buffer(address(buffer))
    landing.made = landing.made | made if landing.has_given else made
    landing.has_made = True
    return 0


def download(piece: pointer[Piece], flat: p_char) -> cython.int:
    target = cython.declare(Piece)
    layout.set_flat(address(target), flat, piece.nbytes)
    fleet = ferries.borrow()
    fleet.prepare(piece.device)
    with cython.nogil:
        fleet.copy_piece(address(target), piece)
    return ferries.conclude(fleet)
