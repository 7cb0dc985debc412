from libc.stdint cimport int64_t

cdef struct Block:
    char* data
    size_t mapped  # the mmap's size, or 0 if the data follows this struct in the same malloc
    int64_t idle_since

cdef Block* allocate(size_t size) noexcept nogil
cdef void release(Block* block) noexcept nogil
cdef void discard_pages(Block* block, size_t start, size_t end) noexcept nogil
cdef void set_recycling(bint on) noexcept nogil
cdef void trim(int64_t idle_before, size_t keep_bytes) noexcept nogil

cdef class Owner:
    cdef Block* block
    cdef size_t size

cdef enum:
    ALIGNMENT = 64
    MIN_MAPPED_SIZE = 128 << 10
    MAX_IDLE = 256
    MAX_IDLE_BYTES = 256 << 20
