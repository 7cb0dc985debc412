"""Describes selected rows of arrays as pieces, at a cost independent of the number of rows.

Here a pool is a piece that describes a whole array. Its axis `indexed` is the one to select along,
and its `nbytes` is the size of one row.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint64_t
from cython.cimports.libc.stdlib import realloc
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, Axis, Piece, overflows
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._memory.rows import RowSelection
from cython.cimports.pinwire._util.buffer import Buffer, extend


def describe_pool(pool: pointer[Piece], view: pointer[View], axis: cython.int) -> cython.int:
    """Describes an array to select along `axis`. The caller frees `pool.axes`, even on error."""
    strides = cython.declare(int64_t[MAX_AXES])
    shape, inner = view.shape, axis + 1
    layout.set_flat(pool, NULL, 0)
    if view.piece.nbytes:
        layout.find_strides(address(view.piece), view.itemsize, view.ndim, shape, strides)
        layout.describe(
            pool, view.piece.base, view.itemsize, view.ndim - inner, shape + inner, strides + inner
        )
        axes = cast(pointer[Axis], realloc(pool.axes, (pool.ndim + inner) * sizeof(Axis)))
        if axes == NULL:
            raise MemoryError("cannot allocate 1 KiB to describe an array")
        pool.axes, pool.indexed, pool.nbytes = axes, pool.ndim, view.piece.nbytes // shape[axis]
        for outer in range(axis, -1, -1):
            axes[pool.ndim] = Axis(shape[outer], strides[outer])
            pool.ndim += 1
    pool.device = view.piece.device
    return 0


def span_of(pool: pointer[Piece], span: pointer[Piece]) -> cython.void:
    """Sets `span` to the flat range from the pool's lowest byte to its highest."""
    layout.set_flat(span, pool.base, pool.run)
    for number in range(pool.ndim):
        reach: int64_t = (pool.axes[number].length - 1) * pool.axes[number].stride
        span.base += min(reach, 0)
        span.nbytes += max(reach, -reach)
    span.run = span.nbytes


def is_within(selection: pointer[RowSelection], rows: int64_t) -> bint:
    if selection.count <= 0:
        return selection.count == 0
    if selection.index != NULL:
        for number in range(selection.count):  # noqa: SIM110
            if not 0 <= selection.index[number] < rows:
                return False
        return True
    reach: int64_t = 0
    if not 0 <= selection.start < rows or not -rows <= selection.step <= rows or not selection.step:
        return False
    if overflows(selection.count - 1, selection.step, address(reach)):
        return False
    return -selection.start <= reach < rows - selection.start


def select(
    pools: pointer[Piece],
    count: uint64_t,
    selection: pointer[RowSelection],
    memory: pointer[Buffer],
) -> int64_t:
    """Appends to `memory` a piece for each pool's selected rows, and then those pieces' axes.

    Returns the total bytes selected, or -1 if out of memory or if that total is too large.
    """
    axis_count: uint64_t = 0
    for number in range(count):
        axis_count += pools[number].ndim
    pieces = cast(pointer[Piece], extend(memory, count * sizeof(Piece) + axis_count * sizeof(Axis)))
    if pieces == NULL:
        return -1
    axes = cast(pointer[Axis], pieces + count)
    total: int64_t = 0
    nbytes: int64_t = 0
    for number in range(count):
        piece: pointer[Piece] = pieces + number
        piece[0] = pools[number]
        if (
            overflows(piece.nbytes, selection.count, address(nbytes))
            or nbytes > INT64_MAX // 4 - total
        ):
            return -1
        if not nbytes:
            layout.set_flat(piece, NULL, 0)
            continue
        piece.axes = cast(pointer[Axis], memcpy(axes, piece.axes, piece.ndim * sizeof(Axis)))
        axes += piece.ndim
        total += nbytes
        chosen: pointer[Axis] = piece.axes + piece.indexed
        piece.nbytes, piece.index, chosen.length = nbytes, selection.index, selection.count
        if selection.index != NULL:
            continue
        piece.base += selection.start * chosen.stride
        chosen.stride *= selection.step
        while piece.ndim and (
            piece.axes.length == 1 or piece.axes.stride == cast(int64_t, piece.run)
        ):
            piece.run *= piece.axes.length
            piece.ndim -= 1
            piece.axes = piece.axes + 1 if piece.ndim else NULL
    return total
