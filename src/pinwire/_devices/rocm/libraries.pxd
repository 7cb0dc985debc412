cdef extern from "<link.h>" nogil:
    cdef struct dl_phdr_info:
        const char* dlpi_name

    int dl_iterate_phdr(int (*visit)(dl_phdr_info*, size_t, void*) noexcept nogil, void* data)

cdef struct Search:
    const char* prefix
    size_t length
    char path[4096]
