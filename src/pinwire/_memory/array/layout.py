"""Copies between flat memory and arrays of any layout, starting and stopping at any byte.

No function here knows where an array of pieces ends, so callers must never ask for more bytes than
it holds.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import malloc
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.pinwire._devices.engine import Rows
from cython.cimports.pinwire._linux.memcpy import copy_cached, copy_nontemporal
from cython.cimports.pinwire._memory.array.layout import (
    GATHER,
    GATHER_NONTEMPORAL,
    MAX_AXES,
    MAX_NEIGHBOURS,
    SCATTER,
    Axis,
    Copy,
    Cursor,
    Piece,
    Stripe,
    copy_runs,
    left_in_piece,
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
    axes = cython.declare(Axis[MAX_AXES])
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
    """Lists the next `size` bytes as at most `count[0]` iovecs.

    Returns how many bytes were listed, and leaves the number of iovecs in `count[0]`.
    """
    listed: uint64_t = 0
    used: uint64_t = 0
    end: p_char = NULL
    while listed < size:
        part: uint64_t = min(size - listed, left_in_piece(address(cursor)))
        stripe = stripe_at(cursor.piece, cursor.offset, part)
        for _ in range(stripe.count):
            if used and stripe.addr == end:
                runs[used - 1].iov_len += stripe.run
            elif used < count[0]:
                runs[used] = iovec(stripe.addr, stripe.run)
                used += 1
            else:
                return listed
            listed += stripe.run
            end = stripe.addr + stripe.run
            stripe.addr += stripe.step
        cursor.offset += stripe.count * stripe.run
    count[0] = used
    return listed


def count_runs(pieces: pointer[Piece], size: uint64_t) -> uint64_t:
    """Counts the runs in the first `size` bytes of the pieces, without merging adjacent ones."""
    count: uint64_t = 0
    while size:
        part: uint64_t = min(size, pieces.nbytes)
        if part:
            count += (part + pieces.run - 1) // pieces.run
        size -= part
        pieces += 1
    return count


def pair_rows(
    target: pointer[Cursor], source: pointer[Cursor], size: uint64_t, rows: pointer[Rows]
) -> uint64_t:
    """Fills `rows` with as much of the next `size` bytes as one 2D copy can move.

    Advances both cursors past those bytes, and returns how many they are.
    """
    size = min(size, left_in_piece(target), left_in_piece(source))
    to = stripe_at(target.piece, target.offset, size)
    origin = stripe_at(source.piece, source.offset, to.run * to.count)
    rows.target, rows.source, rows.run = to.addr, origin.addr, min(to.run, origin.run)
    if to.run > rows.run:
        to.count, to.step = to.run // rows.run, rows.run
    if origin.run > rows.run:
        origin.count, origin.step = origin.run // rows.run, rows.run
    rows.target_step, rows.source_step = to.step, origin.step
    rows.count = min(to.count, origin.count)
    size = rows.run * rows.count
    skip(target, size)
    skip(source, size)
    return size


def copy_between(
    target: pointer[Cursor], source: pointer[Cursor], size: uint64_t, nontemporal: bint
) -> cython.void:
    """Copies the next `size` bytes, whatever the layouts, and moves both cursors past them."""
    between = cython.declare(cython.char[16384])
    rows = cython.declare(Rows)
    while size:
        part: uint64_t = min(size, left_in_piece(source), left_in_piece(target))
        if nontemporal and min(source.piece.run, target.piece.run) >= 1024:
            part = pair_rows(target, source, part, address(rows))
            for _ in range(rows.count):
                copy_nontemporal(rows.target, rows.source, rows.run)
                rows.target += rows.target_step
                rows.source += rows.source_step
        elif source.piece.axes == NULL:
            copy(target, source.piece.base + source.offset, part, SCATTER)
            skip(source, part)
        elif target.piece.axes == NULL:
            copy(source, target.piece.base + target.offset, part, GATHER)
            skip(target, part)
        elif min(source.piece.run, target.piece.run) >= 256:
            part = pair_rows(target, source, part, address(rows))
            copy_rows(address(rows))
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
    copy_between(address(writer), address(reader), source.nbytes, False)


def extent_of(piece: pointer[Piece], lowest: pointer[int64_t]) -> uint64_t:
    """Returns the size of the address range that the piece spans, gaps included.

    Stores the offset of its lowest byte from `piece.base` in `lowest`.
    """
    size: uint64_t = piece.nbytes if piece.axes == NULL else piece.run
    lowest[0] = 0
    for axis in range(0 if piece.axes == NULL else piece.ndim):
        reach: int64_t = (piece.axes[axis].length - 1) * piece.axes[axis].stride
        lowest[0] += min(reach, 0)
        size += max(reach, -reach)
    return size if piece.nbytes else 0


def lies_within(piece: pointer[Piece], first: p_char, length: uint64_t) -> bint:
    """Whether the piece lies in the range. It is validated too, as it may be untrusted input."""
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


def are_alike_and_dense(
    target: pointer[Piece], source: pointer[Piece], lowest: pointer[int64_t]
) -> bint:
    """Whether two strided pieces have the same layout and no gaps, as `channels_last` arrays may.

    If so, one flat copy is enough, and it starts `lowest` bytes from each base.
    """
    if target.axes == NULL or target.index != NULL or source.index != NULL:
        return False
    if target.nbytes != source.nbytes or target.run != source.run or target.ndim != source.ndim:
        return False
    if memcmp(target.axes, source.axes, target.ndim * sizeof(Axis)):
        return False
    covered: int64_t = target.run
    lowest[0] = 0
    for _ in range(target.ndim):
        for index in range(target.ndim):
            axis = target.axes[index]
            if axis.length > 1 and max(axis.stride, -axis.stride) == covered:
                lowest[0] += min((axis.length - 1) * axis.stride, 0)
                covered *= axis.length
                break
        else:
            return False
    return cast(uint64_t, covered) == target.nbytes


def find_strides(
    piece: pointer[Piece],
    itemsize: int64_t,
    ndim: cython.int,
    shape: pointer[int64_t],
    strides: pointer[int64_t],
) -> bint:
    """Recovers strides from a piece and a shape of the same size: the inverse of `describe`.

    Returns False if no array of that shape has this piece.
    """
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


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def stripe_at(piece: pointer[Piece], offset: uint64_t, size: uint64_t) -> Stripe:
    """Returns the stripe at `offset`, of at most `size` bytes. The piece must hold that many."""
    if piece.axes == NULL:
        return Stripe(piece.base + offset, size, 1, 0)
    row_left: uint64_t = 0
    addr = locate(piece, offset, address(row_left))
    run, stride = piece.run, piece.axes[0].stride
    if offset % run or size < run:
        return Stripe(addr, min(size, run - offset % run), 1, 0)
    count: uint64_t = min(row_left, size // run)
    if piece.index != NULL and piece.indexed == 0:
        positions = piece.index + (piece.axes[0].length - row_left)
        most: int64_t = min(count, cast(uint64_t, MAX_NEIGHBOURS))
        neighbours: int64_t = 1
        while neighbours < most and positions[neighbours] == positions[0] + neighbours:
            neighbours += 1
        count = neighbours
    if stride == cast(int64_t, run):
        return Stripe(addr, count * run, 1, 0)
    return Stripe(addr, run, count, stride)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def locate(piece: pointer[Piece], offset: uint64_t, row_left: pointer[uint64_t]) -> p_char:
    """Returns the address of the byte at `offset`.

    Stores in `row_left` how many runs remain along the innermost axis, counting the current one.
    """
    index: int64_t = offset // piece.run
    addr = piece.base + offset % piece.run
    for number in range(piece.ndim):
        axis = piece.axes[number]
        position = index % axis.length
        if number == 0:
            row_left[0] = axis.length - position
        if piece.index != NULL and number == piece.indexed:
            position = piece.index[position]
        addr += position * axis.stride
        index //= axis.length
    return addr


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_flat(array: p_char, flat: p_char, size: uint64_t, how: Copy) -> cython.void:
    if how == GATHER:
        copy_cached(flat, array, size)
    elif how == SCATTER:
        copy_cached(array, flat, size)
    elif how == GATHER_NONTEMPORAL:
        copy_nontemporal(flat, array, size)
    else:
        copy_nontemporal(array, flat, size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_strided(
    piece: pointer[Piece], offset: uint64_t, flat: p_char, size: uint64_t, how: Copy
) -> cython.void:
    rows = cython.declare(Rows)
    while size:
        stripe = stripe_at(piece, offset, size)
        if stripe.count == 1:
            copy_flat(stripe.addr, flat, stripe.run, how)
        else:
            if how == GATHER or how == GATHER_NONTEMPORAL:  # noqa: SIM109
                rows = Rows(flat, stripe.run, stripe.addr, stripe.step, stripe.run, stripe.count)
            else:
                rows = Rows(stripe.addr, stripe.step, flat, stripe.run, stripe.run, stripe.count)
            copy_rows(address(rows))
        part = stripe.run * stripe.count
        offset += part
        flat += part
        size -= part


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_rows(rows: pointer[Rows]) -> cython.void:
    # With a constant size, the compiler emits one move instead of a call to memcpy.
    if rows.run == 8:
        copy_runs(rows[0], 8)
    elif rows.run == 4:
        copy_runs(rows[0], 4)
    elif rows.run == 2:
        copy_runs(rows[0], 2)
    elif rows.run == 1:
        copy_runs(rows[0], 1)
    else:
        copy_runs(rows[0], rows.run)
