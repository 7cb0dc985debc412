# The structs of DLPack 1.x.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; NULL means C order
    uint64_t byte_offset

cdef struct Legacy:
    DLTensor tensor
    void* manager
    void* deleter

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* manager
    void* deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    READ_ONLY = 1
    COPIED = 2

# Values of DLTensor.device_type and DLTensor.code.
cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_ROCM = 10
    DL_COMPLEX = 5

# Describes an array without owning it. Returns 0, or -1 with a Python exception set.
ctypedef int (*Describe)(void* array, DLTensor* tensor) noexcept

# The table of the C exchange interface, which DLPack has had since 1.3.
cdef struct ExchangeApi:
    uint32_t major
    uint32_t minor
    ExchangeApi* older
    void* allocate
    void* export_managed
    void* import_managed
    Describe describe  # may be NULL

cdef object import_array(object producer)
cdef bint is_on_device(object producer) except -1
cdef Describe describer_of(object kind) except? NULL
