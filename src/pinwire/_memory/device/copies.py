"""Lets uncompiled Python code copy with a `Copier`, as the data path does."""

import cython
from cython import NULL, address, cast, p_char, pointer
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, Cursor, Piece
from cython.cimports.pinwire._memory.device import copiers
from cython.cimports.pinwire._memory.device.copies import MAX_BYTES, MAX_RUNS

from pinwire._memory.device import registry


def copy(target: object, source: object) -> None:
    """Copies between two disjoint `Strided` arrays of equal size, without waiting for streams."""
    to = cython.declare(Piece)
    origin = cython.declare(Piece)
    to.axes = origin.axes = NULL
    try:
        describe(address(to), target)
        describe(address(origin), source)
        writer = Cursor(address(to), address(to), 0)
        reader = Cursor(address(origin), address(origin), 0)
        step: uint64_t = MAX_RUNS * min(to.run, origin.run, MAX_BYTES // MAX_RUNS)
        left: uint64_t = origin.nbytes
        while left:
            part: uint64_t = min(left, step)
            copier = copiers.borrow()
            copier.prepare_for(address(to), 1)
            copier.prepare_for(address(origin), 1)
            with cython.nogil:
                copier.copy(address(writer), address(reader), part)
            copiers.conclude(copier)
            left -= part
            PyErr_CheckSignals()
    finally:
        free(to.axes)
        free(origin.axes)


@cython.cfunc
@cython.exceptval(-1, check=False)
def describe(piece: pointer[Piece], array: object) -> cython.int:
    shape = cython.declare(int64_t[MAX_AXES])
    strides = cython.declare(int64_t[MAX_AXES])
    ndim: cython.int = len(array.shape)
    if ndim > MAX_AXES:
        raise ValueError(f"an array has at most {MAX_AXES} dimensions; got {ndim}")
    for axis in range(ndim):
        shape[axis], strides[axis] = array.shape[axis], array.strides[axis]
    base = cast(p_char, cast(uintptr_t, array.address))
    layout.describe(piece, base, array.dtype.itemsize, ndim, shape, strides)
    piece.device = 0 if array.on_host else registry.register_backend(array.backend).number
    return 0
