from libc.stdint cimport uint64_t

cdef enum:
    NAP = 200  # microseconds

cdef void close_handle(void* context, char* base, uint64_t length) noexcept nogil
cdef void unmap_chunk(void* context, char* base, uint64_t length) noexcept nogil
cdef void free_addresses(void* context, char* base, uint64_t length) noexcept nogil
cdef void unpin_and_unmap(void* context, char* base, uint64_t length) noexcept nogil
cdef void free_host(void* context, char* base, uint64_t length) noexcept nogil
