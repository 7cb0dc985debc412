"""Reads the layout of a PyTorch tensor: by C calls where PyTorch has them, or else through Python.

DLPack's C exchange interface gives most of it. That shows neither a freed storage nor a lazy
negation, so PyTorch's own library is asked for those. Its Python methods take ten times as long,
and one gives up the GIL, which beside a busy thread costs 5 ms for each tensor.
"""

import os
import sys

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer
from cython.cimports.cpython.exc import PyErr_Clear
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.pinwire._memory.array import dlpack
from cython.cimports.pinwire._memory.array.dlpack import DL_CPU, DL_CUDA, DL_ROCM, Describe
from cython.cimports.pinwire._memory.array.layout import MAX_AXES
from cython.cimports.pinwire._memory.array.tensors import GetInt32, GetInt64, Predicate, TensorInfo
from cython.cimports.posix.dlfcn import RTLD_LAZY, dlopen, dlsym

from pinwire._memory.array import frameworks

NO_MEMORY = "a tensor without memory of its own, as inside vmap"

types = set()
dtypes = cython.declare(dict, {})  # the results of frameworks.read_dtype, by dtype and by number
strided = cython.declare(object, None)
increment_versions = cython.declare(object, None)
describe_layout = cython.declare(Describe, NULL)  # NULL unless all of the C calls can be made
get_dtype = cython.declare(GetInt32, NULL)
get_offset = cython.declare(GetInt64, NULL)
get_storage_size = cython.declare(GetInt64, NULL)
is_neg = cython.declare(Predicate, NULL)


def add_type(tensor: object) -> cython.int:
    """Prepares for tensors of this one's class, which is PyTorch's Tensor or Parameter."""
    global strided, increment_versions, describe_layout
    strided, increment_versions = sys.modules["torch"].strided, frameworks.fastest_mark_written()
    found: Describe = dlpack.describer_of(type(tensor))
    describe_layout = found if found != NULL and find_getters(tensor) else NULL
    types.add(type(tensor))
    return 0


def describe(value: object, info: pointer[TensorInfo]) -> bint:
    """Runs no Python code. False if the value is no tensor, or needs `describe_slowly`."""
    if describe_layout == NULL or type(value) not in types:
        return False
    layout = address(info.layout)
    if describe_layout(cast(p_void, value), layout):
        PyErr_Clear()
        return False
    if layout.device_type not in (DL_CPU, DL_CUDA, DL_ROCM) or layout.data == NULL:
        return False
    layout.data += layout.byte_offset
    handle = handle_of(value)
    info.is_negated = is_neg(handle) != 0
    return not (
        (layout.strides == NULL and layout.ndim)
        or get_dtype(handle, address(info.dtype))
        or get_offset(handle, address(info.offset))
        or get_storage_size(handle, address(info.storage_size))
    )


def describe_slowly(tensor: object, info: pointer[TensorInfo]) -> cython.int:
    """Describes any tensor, or says why not. The caller gives room for the shape and strides."""
    on_host: bint = tensor.is_cpu
    if not (on_host or tensor.is_cuda) or tensor.layout is not strided or tensor.is_nested:
        raise frameworks.explain_tensor(tensor)
    shape, steps, layout = tensor.shape, tensor.stride(), address(info.layout)
    layout.device_type, layout.ndim = DL_CPU if on_host else DL_CUDA, len(shape)
    for axis in range(min(layout.ndim, cast(cython.int, MAX_AXES))):
        layout.shape[axis], layout.strides[axis] = shape[axis], steps[axis]
    try:
        info.storage_size = tensor.untyped_storage().nbytes()
        layout.data = cast(p_char, cast(uintptr_t, tensor.data_ptr()))
    except RuntimeError:
        raise TypeError(NO_MEMORY) from None
    info.dtype, info.is_negated, info.offset = -1, tensor.is_neg(), tensor.storage_offset()
    return 0


def read_dtype(tensor: object, info: pointer[TensorInfo]) -> tuple:
    """Returns what `frameworks.read_dtype` does, for a tensor that has been described."""
    key = tensor.dtype if info.dtype < 0 else cast(object, info.dtype)
    known = dtypes.get(key)
    if known is None:
        known = dtypes[key] = frameworks.read_dtype(tensor.dtype)
    return known


def mark_written(tensors: object) -> cython.int:
    """Does `frameworks.mark_written` for tensors that have been inspected."""
    increment_versions(tensors)
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def handle_of(tensor: object) -> pointer[uintptr_t]:
    """The C++ tensor, which is one pointer, follows the two words of the Python object's head."""
    return cast(pointer[uintptr_t], cast(p_void, tensor)) + 2


@cython.cfunc
@cython.exceptval(-1, check=False)
def find_getters(tensor: object) -> bint:
    """Returns whether PyTorch's library has the functions, and `handle_of` holds for it."""
    global get_dtype, get_offset, get_storage_size, is_neg
    library = dlopen(b"libtorch_cpu.so", RTLD_LAZY | os.RTLD_NOLOAD)
    if library == NULL or handle_of(tensor)[0] != tensor._cdata:
        return False
    get_dtype = cast(GetInt32, dlsym(library, b"aoti_torch_get_dtype"))
    get_offset = cast(GetInt64, dlsym(library, b"aoti_torch_get_storage_offset"))
    get_storage_size = cast(GetInt64, dlsym(library, b"aoti_torch_get_storage_size"))
    # The three above are in PyTorch's stable C interface, which lacks at::native::is_neg.
    is_neg = cast(Predicate, dlsym(library, b"_ZN2at6native6is_negERKNS_6TensorE"))
    return NULL not in (
        cast(p_void, get_dtype),
        cast(p_void, get_offset),
        cast(p_void, get_storage_size),
        cast(p_void, is_neg),
    )
