from libc.stdint cimport int64_t

cdef char* map_sealed(int fd, size_t size, bint writable) noexcept nogil
cdef char* map_shared(int fd, size_t size, bint writable) noexcept nogil
cdef int lock_byte(int fd, int command, short kind, int64_t byte) noexcept nogil
