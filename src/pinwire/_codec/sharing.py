"""Finds the arrays of a packed message that lie in shared memory, which the peer can map."""

import cython
import numpy as np
from cython import NULL, address, bint, cast, pointer, size_t, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._codec.header import LENT, WRITABLE, ArrayHeader, can_be_view
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.sharing import ALWAYS_STAGED, MAX_STAGED
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.host import allocation, arenas, heap
from cython.cimports.pinwire._util.buffer import extend_or_raise

from pinwire._util.interrupts import reraise_interrupt


def take_views(packed: Packed, writable: bint = False) -> cython.int:
    """Takes the shared arrays out of the payload, and marks them as views in the header."""
    is_structure: bint = packed.holders is not None
    pieces = cast(pointer[Piece], packed.pieces.data) + is_structure
    for number in range(packed.count):
        offset: size_t = cast(pointer[size_t], packed.offsets.data)[number] if is_structure else 0
        array_header = cast(pointer[ArrayHeader], packed.header.data + offset)
        piece = pieces + number
        if (
            can_be_view(array_header.kind)
            and piece.nbytes
            and not piece.device
            and is_shared(piece, 0 if writable else packed.count)
        ):
            cast(pointer[Piece], extend_or_raise(address(packed.lent), sizeof(Piece)))[0] = piece[0]
            array_header.flags |= LENT
            holder = packed.holders[number] if is_structure else packed.first
            # Whatever can be a view is held as a NumPy array, but for tensors, which are writable.
            if writable and (not isinstance(holder, np.ndarray) or holder.flags.writeable):
                array_header.flags |= WRITABLE
            packed.nbytes -= piece.nbytes
            packed.viewed += piece.nbytes
            layout.set_flat(piece, NULL, 0)
    return 0


def release_copied(packed: Packed) -> cython.int:
    """Lets go of the caller's arrays that are not views, once they have all been copied."""
    if packed.holders is None:
        packed.first = packed.first if packed.viewed else None
        return 0
    for number in range(packed.count):
        offset: size_t = cast(pointer[size_t], packed.offsets.data)[number]
        if not cast(pointer[ArrayHeader], packed.header.data + offset).flags & LENT:
            packed.holders[number] = None
    return 0


def make_mappable(packed: Packed) -> bint:
    """Returns whether the whole payload now lies in shared memory.

    If only a small part is private, such as the skeleton, that part is copied to shared memory.
    """
    pieces = cast(pointer[Piece], packed.pieces.data)
    count: size_t = packed.pieces.size // sizeof(Piece)
    most: uint64_t = min(max(packed.nbytes // 8, cast(uint64_t, ALWAYS_STAGED)), packed.nbytes // 2)
    private: uint64_t = 0
    for number in range(count):
        if pieces[number].nbytes and not is_shared(pieces + number, 0):
            private += pieces[number].nbytes
            if private > most or private > MAX_STAGED:
                return False
    if not private:
        return True
    try:
        holder = allocation.hold(heap.size_class_for(private), private)
    except (MemoryError, OSError) as error:
        reraise_interrupt(error)
        return False  # the message can still go by another method
    packed.stand_ins = [*(packed.stand_ins or ()), holder]
    addr = holder.cell.data
    staged = cython.declare(Piece)
    for number in range(count):
        piece = pieces + number
        if piece.nbytes and not is_shared(piece, 0):
            layout.set_flat(address(staged), addr, piece.nbytes)
            if piece.nbytes <= 128 << 10:
                layout.copy_piece(address(staged), piece)
            else:
                with cython.nogil:
                    layout.copy_piece(address(staged), piece)
            free(piece.axes)
            piece[0] = staged
            addr += piece.nbytes
    return True


def is_shared(piece: pointer[Piece], loans: uint64_t) -> bint:
    """Returns whether the piece lies in a shared arena that can record `loans` more loans."""
    lock(address(arenas.guard))
    cell = arenas.cell_of(piece)
    found: bint = cell != NULL and (not loans or cell.arena.loans + loans <= arenas.WORDS)
    unlock(address(arenas.guard))
    return found
