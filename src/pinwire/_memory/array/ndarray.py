"""Makes NumPy arrays without calling Python code."""

import cython
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports import numpy as cnp
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.pinwire._memory.array.layout import MAX_AXES
from cython.cimports.pinwire._memory.array.ndarray import (
    PyArray_Descr,
    PyArray_NewFromDescr,
    PyArray_Type,
    npy_intp,
)

cnp.import_array()


def new_array(dtype: object, ndim: cython.int, shape: pointer[int64_t]) -> object:
    return array_over(NULL, None, dtype, ndim, shape, NULL, False)


def array_over(
    data: p_char,
    owner: object,
    dtype: object,
    ndim: cython.int,
    shape: pointer[int64_t],
    strides: pointer[int64_t],
    writable: bint,
) -> object:
    """An array of memory that `owner` keeps alive. NULL strides mean C order."""
    Py_INCREF(dtype)  # NumPy steals this reference
    array = PyArray_NewFromDescr(
        address(PyArray_Type),
        cast(pointer[PyArray_Descr], dtype),
        ndim,
        cast(pointer[npy_intp], shape),
        cast(pointer[npy_intp], strides),
        data,
        cnp.NPY_ARRAY_WRITEABLE if writable else 0,
        NULL,
    )
    if owner is not None:
        cnp.set_array_base(cast(cnp.ndarray, array), owner)
    return array


def array_at(owner: object, start: int, shape: tuple, strides: tuple, dtype: object) -> object:
    """A writable array over host memory that `owner` keeps alive."""
    lengths = cython.declare(int64_t[MAX_AXES])
    steps = cython.declare(int64_t[MAX_AXES])
    if len(shape) > MAX_AXES:
        raise ValueError(f"an array has at most {MAX_AXES} dimensions; got {len(shape)}")
    for axis in range(len(shape)):
        lengths[axis], steps[axis] = shape[axis], strides[axis]
    data = cast(p_char, cast(uintptr_t, start))
    # Wrap the owner in a tuple. If it is an array, NumPy would keep only its base alive.
    return array_over(data, (owner,), dtype, len(shape), lengths, steps, True)
