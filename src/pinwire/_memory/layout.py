"""Copies between flat memory and arrays of any layout, from any byte to any byte.

No function here knows where a row of pieces ends: callers never ask for more than it holds.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.copies import copy_cached, copy_past_cache
from cython.cimports.pinwire._memory.layout import (
    GATHER,
    GATHER_PAST_CACHE,
    MOST_AXES,
    SCATTER,
    Axis,
    Copy,
    Cursor,
    Piece,
    overflows,
    set_flat,
    start,
)
from cython.cimports.posix.uio import iovec


def describe(
    piece: pointer[Piece],
    base: p_char,
    itemsize: int64_t,
    ndim: cython.int,
    shape: pointer[int64_t],
    strides: pointer[int64_t],
) -> cython.int:
    """Fills in `piece` with as few axes as the layout allows. The caller frees `piece.axes`."""
    axes = cython.declare(Axis[MOST_AXES])
    count: cython.int = 0
    run = nbytes = itemsize
    for index in range(ndim - 1, -1, -1):
        length, stride = shape[index], strides[index]
        nbytes *= length
        if length == 1:
            continue
        if count == 0 and stride == run:
            run *= length
        elif count and stride == axes[count - 1].stride * axes[count - 1].length:
            axes[count - 1].length *= length
        else:
            axes[count].length, axes[count].stride = length, stride
            count += 1
    set_flat(piece, base, nbytes)
    if count and nbytes:
        piece.axes = cast(pointer[Axis], malloc(count * sizeof(Axis)))
        if piece.axes == NULL:
            raise MemoryError(f"cannot allocate {count * sizeof(Axis)} bytes to describe an array")
        memcpy(piece.axes, axes, count * sizeof(Axis))
        piece.run, piece.ndim = run, count
    return 0


def copy(cursor: pointer[Cursor], flat: p_char, size: uint64_t, how: Copy) -> cython.void:
    """Copies the next `size` bytes to or from `flat`, and moves past them."""
    while size:
        piece = cursor.piece
        part = min(size, piece.nbytes - cursor.offset)
        if piece.axes != NULL:
            copy_strided(piece, cursor.offset, flat, part, how)
        elif part:
            copy_flat(piece.base + cursor.offset, flat, part, how)
        flat += part
        size -= part
        cursor.offset += part
        if cursor.offset == piece.nbytes:
            cursor.piece += 1
            cursor.offset = 0


def skip(cursor: pointer[Cursor], size: uint64_t) -> cython.void:
    while size and size >= cursor.piece.nbytes - cursor.offset:
        size -= cursor.piece.nbytes - cursor.offset
        cursor.piece += 1
        cursor.offset = 0
    cursor.offset += size


def list_runs(
    cursor: Cursor, size: uint64_t, runs: pointer[iovec], count: pointer[uint64_t]
) -> uint64_t:
    """Lists the next `size` bytes in at most `count` runs; gives the bytes and runs listed."""
    listed: uint64_t = 0
    used: uint64_t = 0
    row_left: uint64_t = 0
    while listed < size and used < count[0]:
        piece = cursor.piece
        if piece.nbytes == 0:
            cursor.piece += 1
            continue
        part = min(piece.run - cursor.offset % piece.run, piece.nbytes - cursor.offset)
        part = min(part, size - listed)
        runs[used].iov_base = locate(piece, cursor.offset, address(row_left))
        runs[used].iov_len = part
        used += 1
        listed += part
        skip(address(cursor), part)
    count[0] = used
    return listed


def count_runs(pieces: pointer[Piece], size: uint64_t) -> uint64_t:
    count: uint64_t = 0
    while size:
        if pieces.nbytes:
            count += (pieces.nbytes + pieces.run - 1) // pieces.run
        size -= pieces.nbytes
        pieces += 1
    return count


def copy_between(target: pointer[Cursor], source: pointer[Cursor], size: uint64_t) -> cython.void:
    """Copies the next `size` bytes, whatever the layouts, and moves both cursors past them."""
    between = cython.declare(cython.char[16384])
    while size:
        while source.piece.nbytes == source.offset:
            source.piece += 1
        while target.piece.nbytes == target.offset:
            target.piece += 1
        part: uint64_t = min(size, source.piece.nbytes - source.offset)
        if source.piece.axes == NULL:
            copy(target, source.piece.base + source.offset, part, SCATTER)
            skip(source, part)
        elif target.piece.axes == NULL:
            part = min(part, target.piece.nbytes - target.offset)
            copy(source, target.piece.base + target.offset, part, GATHER)
            skip(target, part)
        else:
            part = min(part, sizeof(between))
            copy(source, between, part, GATHER)
            copy(target, between, part, SCATTER)
        size -= part


def copy_piece(target: pointer[Piece], source: pointer[Piece]) -> cython.void:
    """Copies all of `source` to the start of `target`."""
    reader = cython.declare(Cursor)
    writer = cython.declare(Cursor)
    start(address(reader), source)
    start(address(writer), target)
    copy_between(address(writer), address(reader), source.nbytes)


def lies_within(piece: pointer[Piece], first: p_char, length: uint64_t) -> bint:
    """Also checks that the piece makes sense, since a peer may have described it."""
    low: uint64_t = piece.base - first
    if low > length or not 0 < piece.run <= length - low:
        return False
    high: uint64_t = low + piece.run
    nbytes: int64_t = piece.run
    reach: int64_t = 0
    for index in range(piece.ndim):
        axis = piece.axes[index]
        if axis.length < 1 or overflows(nbytes, axis.length, address(nbytes)):
            return False
        if overflows(axis.length - 1, axis.stride, address(reach)):
            return False
        if reach < 0:
            low += reach
        else:
            high += reach
        if low > length or high > length:
            return False
    return cast(uint64_t, nbytes) == piece.nbytes


def find_strides(
    piece: pointer[Piece],
    itemsize: int64_t,
    ndim: cython.int,
    shape: pointer[int64_t],
    strides: pointer[int64_t],
) -> bint:
    """Undoes `describe`, for a shape of as many bytes. False if no array has that piece."""
    if piece.run % itemsize:
        return False
    rest = Axis(piece.run // itemsize, itemsize)
    used: cython.int = 0
    for index in range(ndim - 1, -1, -1):
        if shape[index] > 1 and rest.length == 1 and used < piece.ndim:
            rest = piece.axes[used]
            used += 1
        if rest.length % shape[index]:
            return False
        strides[index] = rest.stride
        rest.length //= shape[index]
        rest.stride *= shape[index]
    return True


def locate(piece: pointer[Piece], offset: uint64_t, row_left: pointer[uint64_t]) -> p_char:
    """The address of a byte, and how many runs its row has from its run on."""
    index: int64_t = offset // piece.run
    place = piece.base + offset % piece.run
    for number in range(piece.ndim):
        axis = piece.axes[number]
        position = index % axis.length
        if number == 0:
            row_left[0] = axis.length - position
        place += position * axis.stride
        index //= axis.length
    return place


def copy_flat(array: p_char, flat: p_char, size: uint64_t, how: Copy) -> cython.void:
    if how == GATHER:
        copy_cached(flat, array, size)
    elif how == SCATTER:
        copy_cached(array, flat, size)
    elif how == GATHER_PAST_CACHE:
        copy_past_cache(flat, array, size)
    else:
        copy_past_cache(array, flat, size)


def copy_strided(
    piece: pointer[Piece], offset: uint64_t, flat: p_char, size: uint64_t, how: Copy
) -> cython.void:
    run, stride = piece.run, piece.axes[0].stride
    row_left: uint64_t = 0
    while size:
        place = locate(piece, offset, address(row_left))
        if offset % run or size < run:
            part = min(size, run - offset % run)
            copy_flat(place, flat, part, how)
        else:
            count = min(row_left, size // run)
            part = count * run
            if how == GATHER or how == GATHER_PAST_CACHE:  # noqa: SIM109
                copy_runs(flat, run, place, stride, run, count)
            else:
                copy_runs(place, stride, flat, run, run, count)
        offset += part
        flat += part
        size -= part


def copy_runs(
    target: p_char,
    target_step: int64_t,
    source: p_char,
    source_step: int64_t,
    run: uint64_t,
    count: uint64_t,
) -> cython.void:
    for _ in range(count):
        # A constant size becomes one move instead of a call.
        if run == 8:
            memcpy(target, source, 8)
        elif run == 4:
            memcpy(target, source, 4)
        elif run == 2:
            memcpy(target, source, 2)
        elif run == 1:
            memcpy(target, source, 1)
        else:
            memcpy(target, source, run)
        target += target_step
        source += source_step
