from libc.stdint cimport int32_t, int64_t
from pinwire._memory.array.dlpack cimport DLTensor

# Functions of PyTorch's library. Each takes the address of a C++ tensor, and a getter returns 0
# for success.
ctypedef int32_t (*GetInt32)(void* tensor, int32_t* value) noexcept
ctypedef int32_t (*GetInt64)(void* tensor, int64_t* value) noexcept
ctypedef unsigned char (*Predicate)(void* tensor) noexcept

cdef struct TensorInfo:
    DLTensor layout
    int32_t dtype         # PyTorch's own number for it, since DLPack gives some dtypes one code
    bint is_negated       # lazily, so that the memory holds the opposite values
    int64_t offset        # of the first item in the storage, in items
    int64_t storage_size

cdef set types  # the tensor classes that have been given to `add_type`

cdef int add_type(object tensor) except -1
cdef bint describe(object value, TensorInfo* info) except -1
cdef int describe_slowly(object tensor, TensorInfo* info) except -1
cdef tuple read_dtype(object tensor, TensorInfo* info)
cdef int mark_written(object tensors) except -1
