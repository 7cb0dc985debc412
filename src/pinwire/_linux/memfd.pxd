cdef char* map_sealed(int fd, size_t size, bint writable) noexcept nogil
