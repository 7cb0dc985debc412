"""Exports memory as DLPack capsules, versioned and legacy."""

import cython
from cython import NULL, address, cast, p_char, p_void, pointer, sizeof
from cython.cimports.cpython.object import PyObject
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._memory.array.capsules import (
    Py_DecRef,
    Py_IncRef,
    Py_IsInitialized,
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyGILState_Ensure,
    PyGILState_Release,
)
from cython.cimports.pinwire._memory.array.dlpack import COPIED, DLTensor, Legacy, Versioned

from pinwire._memory.array.dlpack import BYTE_TYPES, FAMILIES

__all__ = ["export"]

NEWEST_MINOR = 1  # which added the float8 codes
WIDTHS = {
    "int": (8, 16, 32, 64),
    "uint": (8, 16, 32, 64),
    "float": (16, 32, 64),
    "bfloat": (16,),
    "complex": (64, 128),
}
CODES = {name: code for code, name in BYTE_TYPES.items()} | {
    f"{family}{bits}": code for code, family in FAMILIES.items() for bits in WIDTHS[family]
}


def export(array: object, device: tuple, max_version: object, copied: bool) -> object:
    """Returns a capsule for the `Strided` array `array`, which it or its consumer keeps alive."""
    dtype, shape = array.dtype, array.shape
    if dtype.name not in CODES or not dtype.isnative:
        raise BufferError(f"DLPack has no type for {dtype}")
    if any(stride % dtype.itemsize for stride in array.strides):
        raise BufferError(f"DLPack cannot express strides of {array.strides} bytes for {dtype}")
    versioned: cython.bint = max_version is not None and max_version[0] >= 1

    # One block holds either kind of header, then the shape and the strides.
    size: cython.size_t = sizeof(Versioned) + 2 * len(shape) * sizeof(int64_t)
    block = cast(p_char, calloc(1, size))
    if block == NULL:
        raise MemoryError(f"cannot allocate {size} bytes to describe a tensor")
    owner = cast(pointer[PyObject], array)
    tensor = cython.declare(pointer[DLTensor])
    name = cython.declare(cython.p_const_char)
    try:
        if versioned:
            managed = cast(pointer[Versioned], block)
            managed.major, managed.minor = min((1, NEWEST_MINOR), tuple(max_version))
            managed.flags = COPIED if copied else 0
            managed.manager, managed.deleter = owner, cast(p_void, delete_versioned)
            tensor, name = address(managed.tensor), b"dltensor_versioned"
        else:
            legacy = cast(pointer[Legacy], block)
            legacy.manager, legacy.deleter = owner, cast(p_void, delete_legacy)
            tensor, name = address(legacy.tensor), b"dltensor"
        if array.nbytes:
            tensor.data = cast(p_char, cast(uintptr_t, array.address))
        tensor.device_type, tensor.device_id = device
        tensor.code, tensor.bits, tensor.lanes = CODES[dtype.name], 8 * dtype.itemsize, 1
        tensor.ndim = len(shape)
        tensor.shape = cast(pointer[int64_t], block + sizeof(Versioned))
        tensor.strides = tensor.shape + tensor.ndim
        for axis in range(tensor.ndim):
            tensor.shape[axis] = shape[axis]
            tensor.strides[axis] = array.strides[axis] // dtype.itemsize
        capsule = PyCapsule_New(block, name, destroy_capsule)
    except BaseException:
        free(block)
        raise
    Py_IncRef(owner)
    return capsule


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def release(block: p_void, owner: p_void) -> cython.void:
    """Frees an export. Any thread may call this, even after the interpreter has shut down."""
    free(block)
    if Py_IsInitialized():
        state = PyGILState_Ensure()
        Py_DecRef(cast(pointer[PyObject], owner))
        PyGILState_Release(state)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def delete_legacy(managed: pointer[Legacy]) -> cython.void:
    release(managed, managed.manager)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def delete_versioned(managed: pointer[Versioned]) -> cython.void:
    release(managed, managed.manager)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def destroy_capsule(capsule: pointer[PyObject]) -> cython.void:
    """Frees an unconsumed capsule. A consumer renames the capsule and calls the deleter itself."""
    if PyCapsule_IsValid(capsule, b"dltensor"):
        delete_legacy(cast(pointer[Legacy], PyCapsule_GetPointer(capsule, b"dltensor")))
    elif PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        block = PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        delete_versioned(cast(pointer[Versioned], block))
