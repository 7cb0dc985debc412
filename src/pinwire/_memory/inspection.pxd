cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.array.layout cimport MAX_AXES, Piece
from pinwire._memory.array.tensors cimport TensorInfo

# The type that an array is received as. The values are part of the protocol.
cdef enum:
    NUMPY
    NUMPY_SCALAR
    TORCH
    JAX
    CUPY
    BYTES      # this and the later kinds are untyped bytes, which match any dtype and shape
    BYTEARRAY
    RAW        # an mmap or a memoryview of bytes; arrives as a NumPy array
    KINDS

cdef struct View:
    Piece piece
    int kind
    const char* device_id   # a device array's packed DeviceId, valid while its device is in use
    bint writable
    int code           # 0 if the dtype travels as text
    const char* text   # the dtype's text, valid only until Python code next runs
    size_t text_size
    uint64_t structure # the number of the structure that the array is part of, or 0
    int64_t itemsize
    int ndim
    int64_t shape[<int>MAX_AXES]

cdef object storage_type  # torch.UntypedStorage, or None until a tensor has been seen
cdef char codes[32]  # the dtype's wire code for each NumPy type number

cdef object inspect(object value, View* view, bint as_target)
cdef object inspect_described(object tensor, TensorInfo* info, View* view, bint as_target)
cdef object inspect_part(object value, View* view, bint as_target, uint64_t structure)

cdef extern from "numpy/arrayobject.h":
    void* PyDataType_METADATA(cnp.dtype dtype)


cdef inline int code_of(cnp.dtype dtype) noexcept:
    if not 0 <= dtype.type_num < 32 or not cnp.PyArray_ISNBO(dtype.byteorder):
        return 0
    if PyDataType_METADATA(dtype) != NULL:
        return 0
    return 0 if cnp.PyDataType_HASFIELDS(dtype) else codes[dtype.type_num]
