cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.device.device_arrays cimport DeviceArray
from pinwire._memory.array.layout cimport MOST_AXES, Piece

# What an array arrives as. The values are part of the protocol.
cdef enum:
    NUMPY
    NUMPY_SCALAR
    TORCH
    JAX
    CUPY
    BYTES      # from here on: plain bytes, which agree with any dtype and shape
    BYTEARRAY
    RAW        # an mmap or a memoryview of bytes; arrives as a NumPy array
    KINDS

cdef struct View:
    Piece piece
    int kind
    const char* home   # of a device array, for as long as its device is in use
    bint writable
    int code           # 0 if the dtype travels as text
    const char* text   # good until Python code next runs
    size_t text_size
    uint64_t structure # that the array is part of, or 0
    int64_t itemsize
    int ndim
    int64_t shape[<int>MOST_AXES]

cdef object storage_type  # PyTorch's, once one of its tensors has been met
cdef char codes[32]  # by NumPy's type number

cdef object inspect(object value, View* view, bint as_target)
cdef object inspect_part(object value, View* view, bint as_target, uint64_t structure)

cdef object inspect_other(object value, View* view, bint as_target)
cdef object inspect_numpy(cnp.ndarray array, View* view, int kind)
cdef object inspect_bytes(object holder, char* data, int64_t size, View* view, int kind)
cdef object inspect_buffer(object value, View* view)
cdef object inspect_torch(object tensor, View* view, bint as_target)
cdef object inspect_records(object array, View* view, bint as_target)
cdef object inspect_cupy(object array, View* view)
cdef object inspect_own(object tensor, View* view)
cdef object inspect_foreign(object array, View* view, int kind)
cdef int read_layout(
    View* view, int64_t* strides, object shape, object steps, cnp.dtype dtype
) except -1
cdef DeviceArray inspect_device(
    View* view, str kind, object number, uint64_t start, int64_t* strides, cnp.dtype dtype
)
cdef int set_dtype(View* view, cnp.dtype dtype) except -1

cdef extern from "numpy/arrayobject.h":
    void* PyDataType_METADATA(cnp.dtype dtype)


cdef inline int code_of(cnp.dtype dtype) noexcept:
    if not 0 <= dtype.type_num < 32 or not cnp.PyArray_ISNBO(dtype.byteorder):
        return 0
    if PyDataType_METADATA(dtype) != NULL:
        return 0
    return 0 if cnp.PyDataType_HASFIELDS(dtype) else codes[dtype.type_num]
