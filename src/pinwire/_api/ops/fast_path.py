"""The fast path for small contiguous NumPy arrays, PyTorch CPU tensors and `bytes`.

A result of None, or -1 from `send`, means that the caller must take the general path.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.pinwire._api.arguments import read_tag
from cython.cimports.pinwire._api.endpoint import Endpoint, has_logged
from cython.cimports.pinwire._api.ops.fast_path import MAX_DIMENSIONS, MAX_TEXT, SmallHeader
from cython.cimports.pinwire._api.ops.status import Status, new_status
from cython.cimports.pinwire._codec import in_flight
from cython.cimports.pinwire._codec.header import (
    ArrayHeader,
    ArrayInfo,
    dtype_of,
    read_array_header,
    write_array_header,
)
from cython.cimports.pinwire._linux.atomics import barrier
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import tensors
from cython.cimports.pinwire._memory.array.dlpack import DL_CPU
from cython.cimports.pinwire._memory.array.ndarray import new_array
from cython.cimports.pinwire._memory.array.tensors import TensorInfo
from cython.cimports.pinwire._memory.inspection import View
from cython.cimports.pinwire._protocol import fast_path
from cython.cimports.pinwire._protocol.channel import path_of_eager
from cython.cimports.pinwire._protocol.fast_path import Whole
from cython.cimports.pinwire._protocol.match_queue import Selector
from cython.cimports.pinwire._protocol.wire import MAX_WHOLE
from cython.cimports.pinwire._util.buffer import Buffer

from pinwire._codec.values import classes
from pinwire._memory.array import frameworks
from pinwire._util.interrupts import reraise_interrupt

cnp.import_array()

REGISTERED = cython.declare(dict, classes.by_class)
BYTE_CODE = cython.declare(cython.int, inspection.code_of(cnp.PyArray_DescrFromType(cnp.NPY_UINT8)))


def send(endpoint: Endpoint, obj: object, tag: object, message: pointer[Whole]) -> cython.int:
    """Returns the path that the message took, or -1 if it was not sent."""
    table = cython.declare(SmallHeader)
    read_tag(address(message.tag), tag, "tag")
    if not describe(obj, address(table), message):
        storage = describe_tensor(obj, address(table), message, False)
        if storage is None:
            return -1
    path = path_for(endpoint, message)
    return path if path >= 0 and fast_path.send(endpoint, message, 1) else -1


def path_for(endpoint: Endpoint, message: pointer[Whole]) -> cython.int:
    """Returns the path that a message would take, or -1 if the fast path may not send it."""
    path = path_of_eager(endpoint, message.nbytes)
    is_eager: bint = message.nbytes <= endpoint.settings.eager_limit
    return path if is_eager and has_logged(endpoint, path) else -1


def fill(endpoint: Endpoint, target: object, selector: pointer[Selector], may_spin: bint) -> Status:
    table = cython.declare(SmallHeader)
    wanted = cython.declare(Whole)
    if cnp.PyArray_CheckExact(target):
        is_writable: bint = cnp.PyArray_ISWRITEABLE(cast(cnp.ndarray, target))
        if not (is_writable and describe(target, address(table), address(wanted))):
            return None
    else:
        storage = describe_tensor(target, address(table), address(wanted), True)
        if storage is None:
            return None
        tensors.mark_written((target,))
    # The status is allocated early, to overlap with the wait.
    status = new_status(selector.tag, 0, wanted.nbytes, target)
    status.raw_path = fill_whole(endpoint, address(wanted), selector, may_spin)
    status.raw_tag = wanted.tag
    return None if status.raw_path < 0 else status


def fill_whole(
    endpoint: Endpoint, target: pointer[Whole], selector: pointer[Selector], may_spin: bint
) -> cython.int:
    """Receives a message that has the target's header. Returns its path, and sets `target.tag`."""
    message = cython.declare(Whole)
    if in_flight.sends.entries.first != NULL:  # the target may be the source of a pending send
        return -1
    if not look(endpoint, selector, address(message), may_spin):
        return -1
    if not fits(address(message), target):
        fast_path.leave(endpoint)
        return -1
    memcpy(target.data, message.data, target.nbytes)
    target.tag = message.tag
    return fast_path.take(endpoint, address(message))


def receive(endpoint: Endpoint, selector: pointer[Selector], may_spin: bint) -> object:
    message = cython.declare(Whole)
    if not look(endpoint, selector, address(message), may_spin):
        return None
    value = None
    is_allowed: bint = message.nbytes <= endpoint.max_message_bytes
    if is_allowed and message.header[0] == inspection.TORCH:
        return receive_tensor(endpoint, selector, address(message))
    try:
        if is_allowed:
            # Allocating an array or bytes starts no garbage collection.
            value = build(address(message), inspection.NUMPY)
    finally:
        if value is None:
            fast_path.leave(endpoint)
    if value is not None:
        fast_path.take(endpoint, address(message))
    return value


@cython.cfunc
def receive_tensor(
    endpoint: Endpoint, selector: pointer[Selector], message: pointer[Whole]
) -> object:
    """Making a tensor runs Python code, which must not hold the lock that `look` has taken.

    So the tensor is made from a copy of the frame, which is taken only if it is still the next.
    """
    frame = cython.declare(cython.char[MAX_WHOLE])
    size: uint64_t = message.header_size + message.nbytes
    seen = message[0]
    seen.header = cast(p_char, memcpy(frame, message.header, size))
    seen.data = seen.header + seen.header_size
    fast_path.leave(endpoint)
    try:
        array = build(address(seen), inspection.TORCH)
        if array is None:
            return None
        tensor = frameworks.to_torch(array)
    except Exception as error:
        reraise_interrupt(error)
        return None
    PyErr_CheckSignals()
    if not look(endpoint, selector, message, False):
        return None
    if message.header_size + message.nbytes != size or memcmp(message.header, seen.header, size):
        fast_path.leave(endpoint)
        return None
    fast_path.take(endpoint, message)
    return tensor


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def fits(message: pointer[Whole], target: pointer[Whole]) -> bint:
    """Whether the headers are equal, apart from an array standing for a tensor or the reverse."""
    if message.header_size != target.header_size or message.nbytes != target.nbytes:
        return False
    sent, wanted = message.header[0], target.header[0]  # a header starts with the array's kind
    if sent != wanted and not (is_typed_array(sent) and is_typed_array(wanted)):
        return False
    return not memcmp(message.header + 1, target.header + 1, target.header_size - 1)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def is_typed_array(kind: cython.int) -> bint:
    return kind in (inspection.NUMPY, inspection.TORCH)


@cython.cfunc
def describe_tensor(
    value: object, table: pointer[SmallHeader], message: pointer[Whole], as_target: bint
) -> object:
    """Like `describe`. Returns the tensor's storage, which the caller holds on to, or None."""
    info = cython.declare(TensorInfo)
    found = address(info.layout)
    if not tensors.describe(value, address(info)) or found.device_type != DL_CPU:
        return None
    if len(REGISTERED) and type(value) in REGISTERED:
        return None
    items: cython.double = 1  # cannot overflow
    for axis in range(found.ndim):
        items *= found.shape[axis]
    if found.ndim > MAX_DIMENSIONS or not 0 < items * found.bits / 8 <= MAX_WHOLE:
        return None
    view = cython.declare(View)
    try:
        view.structure = 0
        storage = inspection.inspect_described(value, address(info), address(view), as_target)
    except TypeError as error:
        reraise_interrupt(error)
        return None
    free(view.piece.axes)
    if view.piece.axes != NULL or view.piece.device or (as_target and not view.writable):
        return None
    if view.ndim > MAX_DIMENSIONS or view.text_size > MAX_TEXT:
        return None
    header = Buffer(cast(p_char, table), 0, sizeof(SmallHeader))  # which is enough, so never grows
    write_array_header(address(header), address(view))
    message.header, message.header_size = header.data, header.size
    message.data, message.nbytes = view.piece.base, view.piece.nbytes
    return storage if 0 < view.piece.nbytes <= MAX_WHOLE - header.size else None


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
def build(message: pointer[Whole], kind: cython.int) -> object:
    """Returns `bytes`, a NumPy array for a message of that kind, or else None."""
    table = cython.declare(SmallHeader)
    leaf = cython.declare(ArrayInfo)
    if not sizeof(ArrayHeader) <= message.header_size <= sizeof(SmallHeader):
        return None
    start = cast(p_char, memcpy(address(table), message.header, message.header_size))
    barrier()
    end = start + message.header_size
    if not table.array_header.code and kind == inspection.NUMPY:
        return None  # reading a dtype's text runs Python code
    if table.array_header.flags or read_array_header(address(leaf), start, end) != end:
        return None
    if not 0 < leaf.nbytes == message.nbytes:
        return None
    if table.array_header.kind == inspection.BYTES:
        return PyBytes_FromStringAndSize(message.data, message.nbytes)
    if table.array_header.kind != kind:
        return None
    array = new_array(dtype_of(address(leaf)), table.array_header.ndim, leaf.shape)
    memcpy(cnp.PyArray_BYTES(cast(cnp.ndarray, array)), message.data, message.nbytes)
    return array
