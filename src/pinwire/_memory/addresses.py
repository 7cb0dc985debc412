"""Gives uncompiled Python code the address and layout of an array."""

import cython
from cython import NULL, address, cast, pointer
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MAX_AXES
from cython.cimports.pinwire._memory.inspection import BYTES, View

from pinwire._memory.array import dtypes


def describe(value: object, as_target: bool) -> object:
    """Returns (owner, address, shape, strides, dtype, writable, is plain bytes).

    Returns None if the value is not an array.
    """
    view = cython.declare(View)
    steps = cython.declare(int64_t[MAX_AXES])
    view.piece.axes = NULL
    try:
        owner = inspection.inspect(value, address(view), as_target)
        if owner is None:
            return None
        dtype = dtype_in(address(view))
        shape = tuple([view.shape[axis] for axis in range(view.ndim)])
        start = cast(uintptr_t, view.piece.base)
        strides = (0,) * view.ndim
        if view.piece.nbytes:
            layout.find_strides(address(view.piece), view.itemsize, view.ndim, view.shape, steps)
            strides = tuple([steps[axis] for axis in range(view.ndim)])
        return owner, start, shape, strides, dtype, view.writable, view.kind >= BYTES
    finally:
        free(view.piece.axes)


def dtype_in(view: pointer[View]) -> object:
    return (
        dtypes.CODED[view.code - 1] if view.code else dtypes.from_text(view.text[: view.text_size])
    )
