"""Tests whether strided arrays share a byte. If an exact answer takes too long, it is True."""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._memory.array.layout import Axis, Piece
from cython.cimports.pinwire._memory.array.overlap import Outline


def may_overlap(first: pointer[Piece], second: pointer[Piece], effort: pointer[int64_t]) -> bint:
    """`effort` is the remaining budget of search steps. Once it is spent, the answer is True."""
    if not first.nbytes or not second.nbytes:
        return False
    one = cython.declare(Outline)
    other = cython.declare(Outline)
    draw(address(one), first)
    draw(address(other), second)
    gap: int64_t = other.lowest - one.lowest
    return intersect(address(one), one.ndim, address(other), other.ndim, gap, effort)


def may_overlap_itself(piece: pointer[Piece]) -> bint:
    outline = cython.declare(Outline)
    own = address(outline)
    draw(own, piece)
    effort: int64_t = 1 << 16
    for axis in range(own.ndim):
        stride, rows = own.axes[axis].stride, own.axes[axis].length
        row: int64_t
        for row in range(1, min(rows, (own.extents[axis] - 1) // stride + 1)):
            if intersect(own, axis, own, axis, row * stride, address(effort)):
                return True
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def draw(outline: pointer[Outline], piece: pointer[Piece]) -> cython.void:
    outline.lowest, outline.ndim = cast(int64_t, piece.base), 0
    outline.extents[0] = piece.nbytes if piece.axes == NULL else piece.run
    for index in range(0 if piece.axes == NULL else piece.ndim):
        length, stride = piece.axes[index].length, piece.axes[index].stride
        if stride and length > 1:
            outline.lowest += min((length - 1) * stride, 0)
            stride = max(stride, -stride)
            position: cython.int = outline.ndim
            while position and outline.axes[position - 1].stride > stride:
                outline.axes[position] = outline.axes[position - 1]
                position -= 1
            outline.axes[position] = Axis(length, stride)
            outline.ndim += 1
    for index in range(outline.ndim):
        reach: int64_t = (outline.axes[index].length - 1) * outline.axes[index].stride
        outline.extents[index + 1] = outline.extents[index] + reach


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def intersect(
    first: pointer[Outline],
    ndim: cython.int,
    second: pointer[Outline],
    other_ndim: cython.int,
    gap: int64_t,
    effort: pointer[int64_t],
) -> bint:
    """Whether the inner `ndim` axes of `first` overlap the inner `other_ndim` axes of `second`.

    `second` starts `gap` bytes after `first`.
    """
    effort[0] -= 1
    if gap >= first.extents[ndim] or -gap >= second.extents[other_ndim]:
        return False
    if effort[0] < 0 or not (ndim or other_ndim):
        return True
    stride: int64_t = first.axes[ndim - 1].stride if ndim else 0
    other_stride: int64_t = second.axes[other_ndim - 1].stride if other_ndim else 0
    if other_stride > stride:
        return intersect(second, other_ndim, first, ndim, -gap, effort)
    # With equal strides, only the difference between the two rows' numbers matters.
    least: int64_t = 0
    if other_stride == stride:
        other_ndim -= 1
        least = 1 - second.axes[other_ndim].length
    least = max(least, (gap - first.extents[ndim - 1]) // stride - 1)
    most: int64_t = (gap + second.extents[other_ndim]) // stride + 1
    row: int64_t
    for row in range(least, min(most + 1, first.axes[ndim - 1].length)):
        if intersect(first, ndim - 1, second, other_ndim, gap - row * stride, effort):
            return True
    return False
