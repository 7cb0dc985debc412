"""Turns an object into an item. `encoding.pxd` has the format.

A small tree of built-in values and plain arrays is written directly, which is several times faster
than pickling it. Anything else is pickled whole, and so is a tree that holds one object twice.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.buffer import PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux.memcpy import copy_cached
from cython.cimports.pinwire._memory.array.ndarray import array_over
from cython.cimports.pinwire._queue.items.encoding import (
    ARRAY,
    BYTES,
    DICT,
    FALSE,
    FLOAT,
    INT,
    LIST,
    MAX_INLINE,
    MAX_OBJECTS,
    MAX_VALUES,
    NONE,
    PICKLED,
    STR,
    TRUE,
    TUPLE,
    ItemPrefix,
    aligned,
)
from cython.cimports.pinwire._util.buffer import extend_or_raise, free_buffer

from pinwire._queue.items import pickling

cnp.import_array()

# Beside a busy thread the GIL takes 5 ms to get back, which is far longer than a smaller copy.
MIN_COPY_WITHOUT_GIL = cython.declare(uint64_t, 4 << 20)
USUAL_SIZE = cython.declare(uint64_t, 1000)  # spares most items a realloc


@cython.final
@cython.no_gc
@cython.cclass
class Encoded:
    def __dealloc__(self) -> None:
        free_buffer(address(self.head))

    def size(self) -> uint64_t:
        return self.head.size if self.parts is None else aligned(self.head.size) + self.parts_size

    def write(self, target: p_char) -> cython.int:
        if not self.is_raw:
            prefix: pointer[ItemPrefix] = cast(pointer[ItemPrefix], self.head.data)
            prefix.parts_start, prefix.largest_part = aligned(self.head.size), self.largest_part
            memcpy(target, self.head.data, self.head.size)
        if self.parts is not None:
            for part, offset, size in self.parts:
                write_part(target + aligned(self.head.size) + cast(uint64_t, offset), part, size)
        return 0


def encode(value: object, loans: object) -> Encoded:
    """Unless `loans` is None, shared arrays are lent through it instead of being copied."""
    item: Encoded = Encoded.__new__(Encoded)
    extend_or_raise(address(item.head), USUAL_SIZE)
    item.head.size = sizeof(ItemPrefix)
    if loans is None and add_value(item, value):
        return item
    item.head.size, item.parts, item.parts_size, item.largest_part = sizeof(ItemPrefix), None, 0, 0
    arrays, pickles = pickling.dump(value, loans)
    extend_or_raise(address(item.head), 1)[0] = PICKLED
    add_kind(item, LIST, len(arrays))
    for array in arrays:
        add_array(item, array)
    add_number(item, item.parts_size)
    for chunks in pickles:
        start = item.parts_size
        for chunk in chunks:
            add_part(item, chunk, len(chunk))
        add_number(item, item.parts_size - start)
    return item


def raw(data: object) -> Encoded:
    """An item of the bytes of a contiguous buffer."""
    item: Encoded = Encoded.__new__(Encoded)
    item.is_raw = True
    add_part(item, data, data.nbytes)
    return item


def copy(target: p_char, source: p_const_char, size: uint64_t) -> cython.int:
    if size < MIN_COPY_WITHOUT_GIL:
        copy_cached(target, source, size)
    else:
        with cython.nogil:
            copy_cached(target, source, size)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_value(item: Encoded, value: object) -> cython.int:
    """Returns 0 if the value needs pickle."""
    kind = type(value)
    item.values += 1
    if item.values > MAX_VALUES:
        return 0
    if kind is int:
        overflows: cython.int = 0
        add_kind(item, INT, PyLong_AsLongLongAndOverflow(value, address(overflows)))
        return not overflows
    if kind is float:
        number: cython.double = value
        add_kind(item, FLOAT, cast(pointer[uint64_t], address(number))[0])
    elif value is None or kind is bool:
        extend_or_raise(address(item.head), 1)[0] = (
            NONE if value is None else TRUE if value is True else FALSE
        )
    elif kind is tuple and not cast(tuple, value):
        add_kind(item, TUPLE, 0)
    elif not is_new(item, value):
        return 0
    elif kind is str:
        return add_str(item, value)
    elif kind is bytes:
        extend_or_raise(address(item.head), 1)[0] = BYTES
        add_payload(item, value, len(cast(bytes, value)))
    elif kind is cnp.ndarray and has_plain_dtype(cast(cnp.ndarray, value).descr):
        add_array(item, value)
    elif kind is dict:
        add_kind(item, DICT, len(cast(dict, value)))
        for key, member in cast(dict, value).items():
            if not (add_value(item, key) and add_value(item, member)):
                return 0
    elif kind is tuple or kind is list:
        members = tuple(value) if len(value) <= MAX_VALUES else None
        if members is None:
            return 0
        add_kind(item, TUPLE if kind is tuple else LIST, len(members))
        for member in members:
            if not add_value(item, member):
                return 0
    else:
        return 0
    return 1


@cython.cfunc
@cython.exceptval(check=False)
def is_new(item: Encoded, value: object) -> bint:
    """False if the item has this object already, or too many to look through."""
    if item.objects == MAX_OBJECTS:
        return False
    for index in range(item.objects):
        if item.seen[index] == cast(pointer[PyObject], value):
            return False
    item.seen[item.objects] = cast(pointer[PyObject], value)
    item.objects += 1
    return True


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_str(item: Encoded, value: str) -> cython.int:
    size: cython.Py_ssize_t = 0
    if len(value) > MAX_INLINE:
        return 0
    try:
        text: p_const_char = PyUnicode_AsUTF8AndSize(value, address(size))
    except UnicodeEncodeError:
        return 0  # a lone surrogate
    add_kind(item, STR, size)
    memcpy(extend_or_raise(address(item.head), size), text, size)
    return 1


@cython.cfunc
@cython.exceptval(check=False)
def has_plain_dtype(dtype: cnp.dtype) -> bint:
    number = dtype.type_num
    is_numeric: bint = number <= cnp.NPY_CLONGDOUBLE or number == cnp.NPY_FLOAT16
    # A dtype that came out of a pickle is a copy of NumPy's own.
    return is_numeric and (
        dtype is cnp.PyArray_DescrFromType(number)
        or (dtype.isnative and dtype.metadata is None and not cnp.PyDataType_HASFIELDS(dtype))
    )


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def is_fortran(array: cnp.ndarray) -> bint:
    return cnp.PyArray_IS_F_CONTIGUOUS(array) and not cnp.PyArray_IS_C_CONTIGUOUS(array)


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_array(item: Encoded, array: cnp.ndarray) -> cython.int:
    ndim = cnp.PyArray_NDIM(array)
    start: p_char = extend_or_raise(address(item.head), 4 + 8 * ndim)
    start[0], start[1], start[2], start[3] = ARRAY, cnp.PyArray_TYPE(array), is_fortran(array), ndim
    if ndim:
        memcpy(start + 4, cnp.PyArray_DIMS(array), 8 * ndim)
    return add_payload(item, array, cnp.PyArray_NBYTES(array))


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_payload(item: Encoded, part: object, size: uint64_t) -> cython.int:
    add_number(item, size)
    if size <= MAX_INLINE:
        return write_part(extend_or_raise(address(item.head), size), part, size)
    item.parts_size = aligned(item.parts_size)
    add_number(item, item.parts_size)
    return add_part(item, part, size)


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_part(item: Encoded, part: object, size: uint64_t) -> cython.int:
    if size > 1 << 56 or item.parts_size > 1 << 56:  # broadcasting makes arrays of any size
        raise MemoryError(f"cannot allocate {size} bytes of shared memory for a queue")
    if item.parts is None:
        item.parts = []
    item.parts.append((part, item.parts_size, size))
    item.parts_size += size
    item.largest_part = max(item.largest_part, size)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def write_part(target: p_char, part: object, size: uint64_t) -> cython.int:
    if type(part) is cnp.ndarray:
        array = cast(cnp.ndarray, part)
        check_size(cnp.PyArray_NBYTES(array), size)
        if cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_IS_F_CONTIGUOUS(array):
            return copy(target, cnp.PyArray_BYTES(array), size)
        shape: pointer[int64_t] = cast(pointer[int64_t], cnp.PyArray_DIMS(array))
        packed = array_over(target, None, array.descr, cnp.PyArray_NDIM(array), shape, NULL, True)
        cnp.PyArray_CopyInto(packed, array)
        return 0
    view = cython.declare(cython.Py_buffer)
    PyObject_GetBuffer(part, address(view), PyBUF_SIMPLE)
    try:
        check_size(view.len, size)
        return copy(target, cast(p_char, view.buf), size)
    finally:
        PyBuffer_Release(address(view))


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_size(found: uint64_t, size: uint64_t) -> cython.int:
    if found != size:
        raise RuntimeError(f"a buffer of {size} bytes was resized while it was being sent")
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def add_number(item: Encoded, number: uint64_t) -> cython.int:
    memcpy(extend_or_raise(address(item.head), 8), address(number), 8)
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def add_kind(item: Encoded, kind: cython.char, number: uint64_t) -> cython.int:
    extend_or_raise(address(item.head), 1)[0] = kind
    return add_number(item, number)
