from libc.stdint cimport int64_t, uint32_t, uint64_t

from pinwire._devices.engine cimport Outcome, Rows
from pinwire._devices.table cimport RangeEntry, RangeTable
from pinwire._linux.atomics cimport Mutex

# `nrt_tensor_batch_op_t` and `nrt_tensor_batch_t`.
cdef struct BatchOp:
    uint64_t offset
    uint64_t size
    char* buffer

cdef struct Batch:
    void* tensor
    BatchOp* ops
    uint32_t num_ops

ctypedef int (*Init)(int, const char*, const char*) noexcept nogil
ctypedef int (*Allocate)(int, int, size_t, const char*, void**) noexcept nogil
ctypedef void (*Free)(void**) noexcept nogil
ctypedef void* (*GetAddress)(void*) noexcept nogil
ctypedef size_t (*GetSize)(void*) noexcept nogil
ctypedef int (*Slice)(void*, size_t, size_t, const char*, void**) noexcept nogil
ctypedef int (*AccessBatch)(Batch*, uint64_t, unsigned char) noexcept nogil
ctypedef int (*Access)(void*, void*, size_t, size_t) noexcept nogil
ctypedef int (*Copy)(void*, size_t, void*, size_t, size_t) noexcept nogil
ctypedef int (*Store)(void*, void*, size_t) noexcept nogil
ctypedef int (*Export)(uint64_t, uint64_t, int*) noexcept nogil
ctypedef int (*ExportPart)(uint64_t, uint64_t, int*, uint64_t*) noexcept nogil

cdef enum:
    PLACEMENT_DEVICE = 0
    FRAMEWORK_NONE = 1
    UNINITIALIZED = 13

# pinwire's own failures are negative, since libnrt's statuses are positive.
cdef enum:
    NO_HANDLE = -1
    NO_ADDRESS = -2
    NOT_LISTED = -3
    FORKED = -4
    NO_SHARING = -5

cdef class Driver:
    cdef Init nrt_init
    cdef Allocate nrt_tensor_allocate
    cdef Free nrt_tensor_free
    cdef GetAddress nrt_tensor_get_va
    cdef Access nrt_tensor_read
    cdef Access nrt_tensor_write
    cdef GetSize nrt_tensor_get_size
    cdef Slice nrt_tensor_allocate_slice
    cdef AccessBatch nrt_tensor_read_batch
    cdef AccessBatch nrt_tensor_write_batch
    cdef Copy nrt_tensor_copy
    cdef Store nrt_memcpy_to_device
    cdef Export nrt_get_dmabuf_fd
    cdef ExportPart nrt_get_dmabuf_fd_v2

    cdef Mutex turn
    cdef RangeTable table
    cdef uint64_t allocations
    cdef int64_t started_in  # the fork generation that first used libnrt, or -1

    cdef bint forked(self) noexcept nogil
    cdef Outcome create(self, RangeEntry* entry) noexcept nogil
    cdef void destroy(self, RangeEntry* entry) noexcept nogil
    cdef Outcome copy_rows(self, Rows* rows, int direction) noexcept nogil
    cdef bint copy_batches(self, Batch* batches, uint64_t count, int direction) noexcept nogil
    cdef Outcome copy_run(
        self, char* target, char* source, uint64_t length, int direction
    ) noexcept nogil
    cdef Outcome store(self, char* target, char* source, uint64_t length) noexcept nogil

cdef class Owner:
    cdef Driver driver
    cdef RangeEntry entry
    cdef bint is_listed, is_borrowed
    cdef object memory  # for a slice, what keeps the whole tensor alive
    cdef object __weakref__

cdef void* function(dict addresses, str name) except? NULL
