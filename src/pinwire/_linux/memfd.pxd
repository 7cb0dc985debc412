cdef char* map_sealed(int fd, size_t size, bint writable) noexcept nogil
cdef char* map_shared(int fd, size_t size, bint writable) noexcept nogil
