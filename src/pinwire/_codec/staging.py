"""Temporary buffers (stand-ins) for arrays that a transfer must not read or write in place.

An array of a target is staged if it may overlap itself, another array of the target or a pending
send's source, or if its dtype has gaps. It is filled once the whole message has arrived, and then
checked: overlapping arrays are accepted as long as they receive equal values.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, size_t, sizeof
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, qsort
from cython.cimports.libc.string import memcmp
from cython.cimports.pinwire._codec.header import ArrayEntry
from cython.cimports.pinwire._codec.packed import Packed, Staged
from cython.cimports.pinwire._codec.scatter_plan import ScatterPlan
from cython.cimports.pinwire._codec.staging import ByteRange, arrays_of
from cython.cimports.pinwire._memory.array import layout, overlap
from cython.cimports.pinwire._memory.array.layout import Piece
from cython.cimports.pinwire._memory.device import copiers
from cython.cimports.pinwire._util.buffer import Buffer, extend_or_raise, free_buffer

from pinwire._memory.array import gaps


def mark_overlaps(target: Packed) -> cython.int:
    """Marks for staging the arrays that may overlap each other without being the same view."""
    pieces = arrays_of(target)
    memory = Buffer(NULL, 0, 0)
    extents = cast(
        pointer[ByteRange], extend_or_raise(address(memory), target.count * sizeof(ByteRange))
    )
    count: uint32_t = 0
    low: int64_t = 0
    for number in range(target.count):
        if pieces[number].nbytes and source_of(target, number) == number:
            size = layout.extent_of(pieces + number, address(low))
            start: uint64_t = cast(uint64_t, pieces[number].base) + low
            extents[count] = ByteRange(start, start + size, number)
            count += 1
    try:
        sort_ranges(extents, count)
        return mark_sorted(target, extents, count)
    finally:
        free_buffer(address(memory))


def sort_ranges(ranges: pointer[ByteRange], count: uint32_t) -> cython.void:
    for index in range(1, count):
        if ranges[index - 1].start > ranges[index].start:
            qsort(ranges, count, sizeof(ByteRange), by_start)
            return


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def by_start(first: cython.p_const_void, second: cython.p_const_void) -> cython.int:
    one, other = cast(pointer[ByteRange], first).start, cast(pointer[ByteRange], second).start
    return (one > other) - (one < other)


@cython.cfunc
@cython.exceptval(-1, check=False)
def mark_sorted(target: Packed, extents: pointer[ByteRange], count: uint32_t) -> cython.int:
    pieces = arrays_of(target)
    effort: int64_t = 256 * cast(int64_t, count) + (1 << 16)
    reached: uint64_t = 0
    for index in range(count):
        one: pointer[ByteRange] = extents + index
        other: pointer[ByteRange] = one + 1
        has_next: bint = index + 1 < count and other.start < one.end
        while effort > 0 and other < extents + count and other.start < one.end:
            if overlap.may_overlap(pieces + one.number, pieces + other.number, address(effort)):
                target.mark_staged(one.number)
                target.mark_staged(other.number)
            other += 1
        # If the overlap search has used up its budget, stage the array to be safe.
        if effort <= 0 and (has_next or one.start < reached):
            target.mark_staged(one.number)
        reached = max(reached, one.end)
    return 0


def stage(target: Packed) -> cython.int:
    """Gives each marked array a stand-in. Entries that are the same view share one."""
    pieces = arrays_of(target)
    for number in range(target.count):
        piece: pointer[Piece] = pieces + number
        source = source_of(target, number)
        if source not in target.to_stage or not piece.nbytes:
            continue
        stand_in: p_char = pieces[source].base
        if source == number:
            stand_in = stand_in_for(target, piece.nbytes)
            added = cast(pointer[Staged], extend_or_raise(address(target.staged), sizeof(Staged)))
            added[0] = Staged(piece[0], stand_in, number)
        else:
            free(piece.axes)
        layout.set_flat(piece, stand_in, piece.nbytes)
    return 0


def finish(target: Packed, plan: ScatterPlan) -> cython.int:
    """Copies each stand-in to its array, and then checks that the arrays kept their values.

    Returns 0, or 1 + the entry number of an array that an overlapping copy has overwritten.
    """
    staged = cast(pointer[Staged], target.staged.data)
    count: size_t = target.staged.size // sizeof(Staged)
    for index in range(count):
        fill(target, plan, staged + index, False)
    for index in range(count):
        if not fill(target, plan, staged + index, True):
            return staged[index].number + 1
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def fill(target: Packed, plan: ScatterPlan, staged: pointer[Staged], check: bint) -> bint:
    """Copies the stand-in to its array or, with `check`, returns whether the two are equal."""
    array: Piece = staged.array
    array.nbytes = plan.message.leaves[plan.target.leaves[staged.number].partner].nbytes
    gapped = target.gapped.get(staged.number)
    if gapped is not None:
        return gaps.assign(gapped, staged.stand_in[: array.nbytes], check)
    flat = cython.declare(Piece)
    if not check:
        layout.set_flat(address(flat), staged.stand_in, array.nbytes)
        copy(address(array), address(flat))
        return True
    found = PyByteArray_FromStringAndSize(NULL, array.nbytes)
    layout.set_flat(address(flat), PyByteArray_AS_STRING(found), array.nbytes)
    copy(address(flat), address(array))
    return not memcmp(flat.base, staged.stand_in, array.nbytes)


def snapshot(source: Packed) -> cython.int:
    """Replaces each marked array of an outgoing message with a private copy."""
    flat = cython.declare(Piece)
    for number in source.to_stage:
        piece: pointer[Piece] = arrays_of(source) + cast(uint32_t, number)
        if piece.nbytes:
            layout.set_flat(address(flat), stand_in_for(source, piece.nbytes), piece.nbytes)
            copy(address(flat), piece)
            free(piece.axes)
            piece[0] = flat
    return 0


@cython.cfunc
@cython.exceptval(check=True)
def stand_in_for(packed: Packed, nbytes: uint64_t) -> p_char:
    try:
        memory = PyByteArray_FromStringAndSize(NULL, nbytes)
    except MemoryError:
        raise MemoryError(f"cannot allocate a temporary copy of {nbytes} bytes") from None
    if packed.stand_ins is None:
        packed.stand_ins = []
    packed.stand_ins.append(memory)
    return PyByteArray_AS_STRING(memory)


def copy(target: pointer[Piece], source: pointer[Piece]) -> cython.int:
    if not (target.device or source.device):
        with cython.nogil:
            layout.copy_piece(target, source)
        return 0
    copier = copiers.borrow()
    copier.prepare(target.device or source.device)
    with cython.nogil:
        copier.copy_piece(target, source)
    return copiers.conclude(copier)


@cython.cfunc
@cython.exceptval(check=False)
def source_of(packed: Packed, number: uint32_t) -> uint32_t:
    """Returns the first entry that is the same view as this one."""
    if packed.holders is None:
        return 0
    header_at = cast(pointer[size_t], packed.offsets.data)[number]
    return (cast(pointer[ArrayEntry], packed.header.data + header_at) - 1).source
