"""The fast path for small contiguous NumPy arrays and `bytes`.

A result of None, or -1 from `send`, means that the caller must take the general path.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.pinwire._api.arguments import read_tag
from cython.cimports.pinwire._api.endpoint import Endpoint, has_logged
from cython.cimports.pinwire._api.ops.fast_path import MAX_DIMENSIONS, SmallHeader
from cython.cimports.pinwire._api.ops.status import Status, new_status
from cython.cimports.pinwire._codec import in_flight
from cython.cimports.pinwire._codec.header import (
    ArrayHeader,
    ArrayInfo,
    dtype_of,
    read_array_header,
)
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array.ndarray import new_array
from cython.cimports.pinwire._protocol import fast_path
from cython.cimports.pinwire._protocol.channel import path_of_eager
from cython.cimports.pinwire._protocol.fast_path import Whole
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.wire import MAX_WHOLE

cnp.import_array()

BYTE_CODE = cython.declare(cython.int, inspection.code_of(cnp.PyArray_DescrFromType(cnp.NPY_UINT8)))


def send(endpoint: Endpoint, obj: object, tag: object, message: pointer[Whole]) -> cython.int:
    """Returns the path that the message took, or -1 if it was not sent."""
    table = cython.declare(SmallHeader)
    read_tag(address(message.tag), tag, "tag")
    if not describe(obj, address(table), message) or message.nbytes > endpoint.settings.eager_limit:
        return -1
    if not has_logged(endpoint, path_of_eager(endpoint, message.nbytes)):
        return -1
    return fast_path.send(endpoint, message)


def fill(endpoint: Endpoint, target: object, selector: pointer[Selector], may_spin: bint) -> Status:
    table = cython.declare(SmallHeader)
    wanted = cython.declare(Whole)
    message = cython.declare(Whole)
    if not cnp.PyArray_CheckExact(target) or not cnp.PyArray_ISWRITEABLE(cast(cnp.ndarray, target)):
        return None
    if not describe(target, address(table), address(wanted)):
        return None
    if in_flight.sends.entries.first != NULL:  # the target may be the source of a pending send
        return None
    # The status is allocated early, to overlap with the wait.
    status = new_status(selector.tag, 0, wanted.nbytes, target)
    if not look(endpoint, selector, address(message), may_spin):
        return None
    same_size: bint = message.header_size == wanted.header_size and message.nbytes == wanted.nbytes
    if not same_size or memcmp(message.header, wanted.header, wanted.header_size):
        fast_path.leave(endpoint)
        return None
    memcpy(wanted.data, message.data, wanted.nbytes)
    status.raw_tag, status.raw_path = message.tag, fast_path.take(endpoint, address(message))
    return status


def receive(endpoint: Endpoint, selector: pointer[Selector], may_spin: bint) -> object:
    message = cython.declare(Whole)
    if not look(endpoint, selector, address(message), may_spin):
        return None
    value = None
    try:
        if message.nbytes <= endpoint.max_message_bytes:
            # Allocating an array or bytes starts no garbage collection.
            value = build(address(message))
    finally:
        if value is None:
            fast_path.leave(endpoint)
    if value is not None:
        fast_path.take(endpoint, address(message))
    return value


@cython.cfunc
@cython.exceptval(check=False)
def describe(value: object, table: pointer[SmallHeader], message: pointer[Whole]) -> bint:
    nbytes: int64_t
    if cnp.PyArray_CheckExact(value):
        array = cast(cnp.ndarray, value)
        ndim, code = cnp.PyArray_NDIM(array), inspection.code_of(array.descr)
        if not code or ndim > MAX_DIMENSIONS or not cnp.PyArray_IS_C_CONTIGUOUS(array):
            return False
        table.array_header = ArrayHeader(inspection.NUMPY, ndim, code, 0, 0)
        nbytes = cnp.PyArray_ITEMSIZE(array)
        for axis in range(ndim):
            table.shape[axis] = cnp.PyArray_DIMS(array)[axis]
            nbytes *= table.shape[axis]
        message.data = cnp.PyArray_BYTES(array)
    elif type(value) is bytes:
        table.array_header = ArrayHeader(inspection.BYTES, 1, BYTE_CODE, 0, 0)
        nbytes = table.shape[0] = len(cast(bytes, value))
        message.data = PyBytes_AS_STRING(value)
    else:
        return False
    message.header, message.header_size = (
        cast(p_char, table),
        sizeof(ArrayHeader) + 8 * table.array_header.ndim,
    )
    message.nbytes = nbytes
    return 0 < nbytes <= MAX_WHOLE - message.header_size


@cython.cfunc
@cython.exceptval(-1, check=False)
def look(
    endpoint: Endpoint, selector: pointer[Selector], message: pointer[Whole], may_spin: bint
) -> bint:
    if not fast_path.is_usable(endpoint):
        return False
    if may_spin:
        if not fast_path.await_frame(endpoint):
            return False
        PyErr_CheckSignals()  # a pending signal would otherwise raise after the message was taken
    if not fast_path.look(endpoint, selector, message):
        return False
    if has_logged(endpoint, path_of_eager(endpoint, message.nbytes)):
        return True
    fast_path.leave(endpoint)
    return False


@cython.cfunc
def build(message: pointer[Whole]) -> object:
    table = cython.declare(SmallHeader)
    leaf = cython.declare(ArrayInfo)
    if not sizeof(ArrayHeader) <= message.header_size <= sizeof(SmallHeader):
        return None
    start = cast(p_char, memcpy(address(table), message.header, message.header_size))
    barrier()
    end = start + message.header_size
    if (
        not table.array_header.code
        or table.array_header.flags
        or read_array_header(address(leaf), start, end) != end
    ):
        return None
    if not 0 < leaf.nbytes == message.nbytes:
        return None
    if table.array_header.kind == inspection.BYTES:
        return PyBytes_FromStringAndSize(message.data, message.nbytes)
    if table.array_header.kind != inspection.NUMPY:
        return None
    array = new_array(dtype_of(address(leaf)), table.array_header.ndim, table.shape)
    memcpy(cnp.PyArray_BYTES(cast(cnp.ndarray, array)), message.data, message.nbytes)
    return array
