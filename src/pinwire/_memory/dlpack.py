"""Views any DLPack producer's host memory as a NumPy array, in dtypes that NumPy's own refuses."""

import cython
import numpy as np
from cython import NULL, address, bint, cast, pointer
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer, PyCapsule_IsValid
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._memory.dlpack import COPIED, READ_ONLY, DLTensor, Legacy, Versioned
from cython.cimports.pinwire._memory.layout import MOST_AXES
from cython.cimports.pinwire._memory.ndarrays import array_over

from pinwire._memory import dtypes
from pinwire._memory.frameworks import refuse_device

HOST_DEVICES = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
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
    """The capsule is kept unconsumed, so its own destructor calls the deleter, once."""
    if hasattr(producer, "__dlpack_device__"):
        check_device(producer.__dlpack_device__()[0])
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1))
        except TypeError:
            capsule = producer.__dlpack__()
    except (BufferError, TypeError) as error:
        raise TypeError(f"an object whose __dlpack__ refuses ({error})") from None
    if PyCapsule_IsValid(capsule, b"dltensor"):
        legacy = cast(pointer[Legacy], PyCapsule_GetPointer(capsule, b"dltensor"))
        return wrap(address(legacy.tensor), capsule, True)
    if not PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        raise TypeError("an object whose __dlpack__ gives no DLPack capsule")
    managed = cast(pointer[Versioned], PyCapsule_GetPointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"an array in DLPack version {managed.major}, where 1 is understood")
    # What is written to a copy would never reach the producer.
    return wrap(address(managed.tensor), capsule, not managed.flags & (READ_ONLY | COPIED))


def check_device(device_type: int) -> None:
    if device_type not in HOST_DEVICES:
        raise refuse_device(f"DLPack device type {int(device_type)}")


def dtype_of(code: int, bits: int, lanes: int) -> np.dtype:
    name = f"{FAMILIES[code]}{bits}" if code in FAMILIES else BYTE_TYPES.get(code)
    dtype = None if name is None else dtypes.named(name)
    if dtype is None or lanes != 1 or name == "float128" or dtype.itemsize * 8 != bits:
        raise TypeError(f"a DLPack array of type code {code} with {bits} bits and {lanes} lanes")
    return dtype


def wrap(tensor: pointer[DLTensor], capsule: object, writable: bint) -> object:
    check_device(tensor.device_type)
    dtype = dtype_of(tensor.code, tensor.bits, tensor.lanes)
    if not 0 <= tensor.ndim <= MOST_AXES:
        raise TypeError(f"a DLPack array of {tensor.ndim} dimensions")
    shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
    if 0 in shape:
        return np.empty(shape, dtype)
    if tensor.data == NULL:
        raise TypeError("a DLPack array without data")
    strides = cython.declare(int64_t[MOST_AXES])
    step: int64_t = tensor.bits // 8
    for axis in range(tensor.ndim - 1, -1, -1):
        strides[axis] = step if tensor.strides == NULL else tensor.strides[axis] * tensor.bits // 8
        step *= tensor.shape[axis]
    data = tensor.data + tensor.byte_offset
    return array_over(data, capsule, dtype, tensor.ndim, tensor.shape, strides, writable)
