"""Turns an item back into an object, and frees its block or lends it to the large arrays in it."""

import pickle

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.buffer import PyBUF_READ
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.memoryview import PyMemoryView_FromMemory
from cython.cimports.cpython.unicode import PyUnicode_DecodeUTF8
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._memory.array.layout import MAX_AXES
from cython.cimports.pinwire._memory.array.ndarray import array_over
from cython.cimports.pinwire._queue.items import encoding
from cython.cimports.pinwire._queue.items.encoding import MAX_INLINE, ItemPrefix
from cython.cimports.pinwire._queue.memory import reclaim
from cython.cimports.pinwire._queue.memory.header import ItemBlock
from cython.cimports.pinwire._queue.memory.heap import QueueHeap, block_of, data_of
from cython.cimports.pinwire._queue.memory.lease import lease

from pinwire._queue.items import pickling

cnp.import_array()

MIN_LENT = cython.declare(uint64_t, 64 << 10)
# An array that is this many times smaller than its neighbour is copied, or keeping a label would
# keep its image too.
MAX_DISPROPORTION = cython.declare(uint64_t, 16)


@cython.final
@cython.no_gc
@cython.freelist(4)
@cython.cclass
class ItemReader:
    heap: QueueHeap
    block_id: uint32_t
    at: p_char
    parts: p_char
    min_lent: uint64_t
    lease: object
    cells: object


def decode(heap: QueueHeap, block_id: uint32_t, cells: object) -> object:
    """Takes over a block. `cells` are the mappings of the shared arrays that the item lends."""
    generation = fork.generation
    block: pointer[ItemBlock] = block_of(heap, block_id)
    data: p_char = data_of(heap, block_id)
    reader: ItemReader = None
    try:
        if block.is_raw:
            return pickle.loads(read_bytes(data, block.size))
        prefix: pointer[ItemPrefix] = cast(pointer[ItemPrefix], data)
        reader = ItemReader.__new__(ItemReader)
        reader.heap, reader.block_id, reader.cells = heap, block_id, cells
        reader.at, reader.parts = data + sizeof(ItemPrefix), data + prefix.parts_start
        reader.min_lent = max(MIN_LENT, prefix.largest_part // MAX_DISPROPORTION)
        return read_value(reader)
    finally:
        if (reader is None or reader.lease is None) and generation == fork.generation:
            reclaim.release(heap, block_id)


def read_raw(heap: QueueHeap, block_id: uint32_t) -> bytes:
    """Takes over the block of a raw item."""
    try:
        return read_bytes(data_of(heap, block_id), block_of(heap, block_id).size)
    finally:
        reclaim.release(heap, block_id)


@cython.cfunc
def read_value(reader: ItemReader) -> object:
    kind: cython.int = reader.at[0]
    reader.at += 1
    if kind == encoding.NONE:
        return None
    if kind == encoding.FALSE or kind == encoding.TRUE:
        return kind == encoding.TRUE
    if kind == encoding.ARRAY:
        return read_array(reader)
    if kind == encoding.PICKLED:
        return read_pickles(reader)
    number: uint64_t = read_number(reader)
    if kind == encoding.INT:
        return cast(int64_t, number)
    if kind == encoding.FLOAT:
        return cast(pointer[cython.double], address(number))[0]
    if kind == encoding.STR:
        reader.at += number
        return PyUnicode_DecodeUTF8(reader.at - number, number, NULL)
    if kind == encoding.BYTES:
        return read_bytes(find_payload(reader, number), number)
    if kind == encoding.DICT:
        mapping = {}
        for _ in range(number):
            key = read_value(reader)
            mapping[key] = read_value(reader)
        return mapping
    members = [read_value(reader) for _ in range(number)]
    return members if kind == encoding.LIST else tuple(members)


@cython.cfunc
def read_array(reader: ItemReader) -> object:
    shape = cython.declare(int64_t[MAX_AXES])
    dtype = cnp.PyArray_DescrFromType(reader.at[0])
    is_fortran: bint = reader.at[1]
    ndim: cython.int = reader.at[2]
    memcpy(shape, reader.at + 3, 8 * ndim)
    reader.at += 3 + 8 * ndim
    size = read_number(reader)
    data: p_char = find_payload(reader, size)
    if size >= reader.min_lent and reader.lease is None:
        reader.lease = lease(reader.heap, reader.block_id)
    strides = cython.declare(int64_t[MAX_AXES])
    stride: int64_t = dtype.itemsize
    for axis in range(ndim if is_fortran else 0):
        strides[axis] = stride
        stride *= shape[axis]
    steps: pointer[int64_t] = address(strides[0]) if is_fortran else NULL
    if size >= reader.min_lent and reader.lease is not None:
        return array_over(data, reader.lease, dtype, ndim, shape, steps, True)
    array = array_over(NULL, None, dtype, ndim, shape, steps, False)
    encoding.copy(cnp.PyArray_BYTES(cast(cnp.ndarray, array)), data, size)
    return array


@cython.cfunc
def read_pickles(reader: ItemReader) -> object:
    arrays = read_value(reader)
    start: p_char = reader.parts + read_number(reader)
    size = read_number(reader)
    tensors = PyMemoryView_FromMemory(start, size, PyBUF_READ) if size else None
    stream = PyMemoryView_FromMemory(start + size, read_number(reader), PyBUF_READ)
    if not arrays and tensors is None and reader.cells is None:
        return pickle.loads(stream)
    try:
        return pickling.load(stream, tensors, arrays, reader.cells)
    finally:
        # A traceback may keep these for longer than the block lasts.
        stream.release()
        if tensors is not None:
            tensors.release()


@cython.cfunc
def read_bytes(data: p_char, size: uint64_t) -> bytes:
    if size <= MAX_INLINE:
        return data[:size]
    made = PyBytes_FromStringAndSize(NULL, size)
    encoding.copy(PyBytes_AS_STRING(made), data, size)
    return made


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def find_payload(reader: ItemReader, size: uint64_t) -> p_char:
    if size > MAX_INLINE:
        return reader.parts + read_number(reader)
    reader.at += size
    return reader.at - size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def read_number(reader: ItemReader) -> uint64_t:
    number = cython.declare(uint64_t)
    memcpy(address(number), reader.at, 8)
    reader.at += 8
    return number
