"""Checks the rows that a read or a write names."""

from __future__ import annotations

import operator

import cython
import numpy as np
from cython import NULL, bint, cast, pointer
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._memory.rows import RowSelection

from pinwire._memory.array import frameworks
from pinwire.errors import LimitError

cnp.import_array()

MAX_ROWS = 100_000_000


@cython.final
@cython.cclass
class RowIndex:
    """A copy of the row indices, since the caller may change them while a request is under way."""


def first_rows(count: int64_t) -> RowIndex:
    rows: RowIndex = RowIndex.__new__(RowIndex)
    rows.selection = RowSelection(NULL, 0, 1, count)
    return rows


def read_rows(value: object, length: int64_t, name: str, distinct: bint) -> RowIndex:
    if type(value) is slice:
        return read_slice(value, length, name)
    index = read_index(value, name)
    rows = first_rows(len(index))
    positions = cast(pointer[int64_t], cnp.PyArray_BYTES(cast(cnp.ndarray, index)))
    consecutive: bint = True
    for number in range(rows.selection.count):
        if not 0 <= positions[number] < length:
            raise ValueError(
                f"{name}[{number}] is {positions[number]}, and there are {length} rows"
            )
        consecutive &= positions[number] == positions[0] + number
    if not consecutive:
        rows.index, rows.selection.index = index, positions
        if distinct:
            refuse_twins(rows, length, name)
    elif rows.selection.count:
        rows.selection.start = positions[0]
    return rows


@cython.cfunc
def read_slice(value: object, length: int64_t, name: str) -> RowIndex:
    """Reads a slice. Unlike in Python, its bounds are neither clipped nor counted from the end."""
    for bound in (value.start, value.stop, value.step):
        if isinstance(bound, (bool, np.bool_)):
            raise ValueError(f"{name} must not be made of booleans; got {value}")
        if bound is not None and not hasattr(type(bound), "__index__"):
            raise ValueError(f"{name} must be made of integers; got {value}")
    for bound in (value.start, value.stop):
        if bound is not None and not 0 <= operator.index(bound) <= length:
            raise ValueError(f"{name} is {value}, and there are {length} rows")
    chosen = range(length)[value]
    if chosen.step < 0 and value.start == length and length:
        raise ValueError(f"{name} is {value}, and there are {length} rows")
    rows = first_rows(len(chosen))
    if chosen:
        rows.selection.start, rows.selection.step = (
            chosen.start,
            chosen.step if len(chosen) > 1 else 1,
        )
    return rows


@cython.cfunc
def read_index(value: object, name: str) -> object:
    """Returns the indices as a new contiguous array of int64."""
    if hasattr(type(value), "__len__") and getattr(value, "ndim", 1) and len(value) > MAX_ROWS:
        raise LimitError(f"one call may list {MAX_ROWS:,} rows; {name} has {len(value):,}")
    if frameworks.is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu().numpy()
    elif frameworks.is_instance(value, "numpy.ma", "MaskedArray"):
        raise ValueError(f"{name} is a masked array; its compressed() gives the indices")
    elif type(value) is list or type(value) is tuple:
        for item in value:
            if type(item) is not int and isinstance(item, (bool, np.bool_)):
                raise ValueError(f"{name} must hold indices, and not booleans")
    index = np.atleast_1d(np.asarray(value))
    if index.dtype.kind == "b":
        raise ValueError(f"{name} must hold indices, and not booleans; np.flatnonzero gives them")
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a slice or a sequence of 64-bit integers; got a "
            f"{type(value).__name__} of {index.dtype} and shape {index.shape}"
        )
    if index.dtype.kind == "u" and index.size and index.max() >= 2**63:
        raise ValueError(f"{name} holds {index.max()}, which is past the last row")
    return index.astype(np.int64, order="C")


@cython.cfunc
@cython.exceptval(-1, check=False)
def refuse_twins(rows: RowIndex, length: int64_t, name: str) -> cython.int:
    twin: int64_t = -1
    if length // 128 <= rows.selection.count + 1024:
        marks = bytearray(length // 8 + 1)
        seen = PyByteArray_AS_STRING(marks)
        for number in range(rows.selection.count):
            position = rows.selection.index[number]
            if seen[position >> 3] >> (position & 7) & 1:
                twin = position
                break
            seen[position >> 3] |= 1 << (position & 7)
    else:  # a bitmap of all the rows would cost more than sorting
        ordered = np.sort(rows.index)
        twins = ordered[1:][ordered[1:] == ordered[: len(ordered) - 1]]
        twin = twins[0] if len(twins) else -1
    if twin >= 0:
        raise ValueError(f"{name} names the row {twin} twice, as a destination")
    return 0
