"""Imports a DLPack array: as a NumPy array on the host, or as a `Description` on a device."""

import cython
import numpy as np
from cython import NULL, address, bint, cast, p_char, pointer
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer, PyCapsule_IsValid
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.pinwire._memory.array.dlpack import (
    COPIED,
    READ_ONLY,
    Describe,
    DLTensor,
    ExchangeApi,
    Legacy,
    Versioned,
)
from cython.cimports.pinwire._memory.array.layout import MAX_AXES, overflows
from cython.cimports.pinwire._memory.array.ndarray import array_over

from pinwire._devices.names import DEFAULT_STREAMS
from pinwire._memory.array import dtypes
from pinwire._memory.array.frameworks import refuse_device
from pinwire._memory.array.interfaces import Description
from pinwire._util.interrupts import reraise_interrupt

HOST_DEVICES = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
KINDS = {2: "cuda", 13: "cuda", 10: "rocm", 18: "neuron"}  # 13 is managed memory
FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def import_array(producer: object) -> object:
    """Views the producer's memory.

    The capsule is kept but never marked as consumed, so its own destructor calls the deleter once.
    """
    asked = {}
    if hasattr(producer, "__dlpack_device__"):
        kind = kind_of(producer.__dlpack_device__()[0])
        if kind in DEFAULT_STREAMS:  # the producer makes this stream wait for its pending work
            asked["stream"] = DEFAULT_STREAMS[kind]
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1), **asked)
        except TypeError as error:
            reraise_interrupt(error)
            capsule = producer.__dlpack__(**asked)
    except (BufferError, TypeError) as error:
        reraise_interrupt(error)
        raise TypeError(f"an object whose __dlpack__ refuses ({error})") from None
    if PyCapsule_IsValid(capsule, b"dltensor"):
        legacy = cast(pointer[Legacy], PyCapsule_GetPointer(capsule, b"dltensor"))
        return wrap(address(legacy.tensor), capsule, True)
    if not PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        raise TypeError("an object whose __dlpack__ gives no DLPack capsule")
    managed = cast(pointer[Versioned], PyCapsule_GetPointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"an array in DLPack version {managed.major}, where 1 is understood")
    # A copy counts as read-only, since writes to it would never reach the producer.
    return wrap(address(managed.tensor), capsule, not managed.flags & (READ_ONLY | COPIED))


def is_on_device(producer: object) -> bint:
    return hasattr(producer, "__dlpack_device__") and producer.__dlpack_device__()[0] in KINDS


def describer_of(kind: object) -> Describe:
    """Returns the C function that describes arrays of this type, or NULL if it offers none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        return NULL
    table = cast(pointer[ExchangeApi], PyCapsule_GetPointer(capsule, b"dlpack_exchange_api"))
    while table != NULL and table.major != 1:
        table = table.older
    return NULL if table == NULL else table.describe


def kind_of(device_type: object) -> str:
    if device_type not in HOST_DEVICES and device_type not in KINDS:
        raise refuse_device(f"DLPack device type {int(device_type)}")
    return KINDS.get(device_type, "cpu")


def dtype_of(code: int, bits: int, lanes: int) -> np.dtype:
    name = f"{FAMILIES[code]}{bits}" if code in FAMILIES else BYTE_TYPES.get(code)
    dtype = None if name is None else dtypes.named(name)
    if dtype is None or lanes != 1 or name == "float128" or dtype.itemsize * 8 != bits:
        raise TypeError(f"a DLPack array of type code {code} with {bits} bits and {lanes} lanes")
    return dtype


@cython.cfunc
def wrap(tensor: pointer[DLTensor], capsule: object, writable: bint) -> object:
    kind = kind_of(tensor.device_type)
    dtype = dtype_of(tensor.code, tensor.bits, tensor.lanes)
    if not 0 <= tensor.ndim <= MAX_AXES:
        raise TypeError(f"a DLPack array of {tensor.ndim} dimensions")
    shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
    if 0 in shape and kind == "cpu":
        return np.empty(shape, dtype)
    if tensor.data == NULL and 0 not in shape:
        raise TypeError("a DLPack array without data")
    strides = cython.declare(int64_t[MAX_AXES])
    itemsize: int64_t = tensor.bits // 8
    step = itemsize
    for axis in range(tensor.ndim - 1, -1, -1):
        if tensor.strides == NULL:
            strides[axis] = step
        elif overflows(tensor.strides[axis], itemsize, address(strides[axis])):
            raise ValueError(f"an array with the stride {tensor.strides[axis]}, which is too large")
        if overflows(step, tensor.shape[axis], address(step)):
            raise ValueError(f"an array with the shape {tuple(shape)}, which is too large")
    data = cast(p_char, cast(uintptr_t, tensor.data) + tensor.byte_offset)  # NULL if it is empty
    if kind != "cpu":
        steps = [strides[axis] for axis in range(tensor.ndim)]
        addr, stream = cast(cython.size_t, data), DEFAULT_STREAMS.get(kind)
        return Description(
            kind, tensor.device_id, capsule, addr, shape, steps, dtype, writable, stream
        )
    return array_over(data, capsule, dtype, tensor.ndim, tensor.shape, strides, writable)
