from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    PAGE = 64 << 10        # the unit that the library pins and maps
    MAX_PAGES = 64        # per engine, since each takes some of the GPU's small BAR1 window
    MAX_WRITTEN = 8 << 10  # above this many bytes, the driver's copy is as fast

# GDRCopy's gdr_mh_t.
cdef struct Handle:
    unsigned long value

# The fields are in the order of `CALLS` in gdrcopy.py.
cdef struct Library:
    void* (*gdr_open)() noexcept nogil
    int (*gdr_close)(void*) noexcept nogil
    int (*gdr_pin_buffer)(void*, unsigned long, size_t, uint64_t, uint32_t, Handle*) noexcept nogil
    int (*gdr_unpin_buffer)(void*, Handle) noexcept nogil
    int (*gdr_map)(void*, Handle, void**, size_t) noexcept nogil
    int (*gdr_unmap)(void*, Handle, void*, size_t) noexcept nogil
    int (*gdr_copy_to_mapping)(Handle, void*, const void*, size_t) noexcept nogil

cdef struct Page:
    uint64_t start
    uint64_t buffer_id  # 0 for an unused entry
    Handle handle
    void* mapped        # NULL if the page could not be mapped

cdef class Mappings:
    cdef void* session
    cdef uint32_t generation
    cdef Page pages[<int>MAX_PAGES]
    cdef int oldest

    cdef Page* find(self, uint64_t start, uint64_t buffer_id) noexcept nogil
    cdef Page* add(self, uint64_t start, uint64_t buffer_id, bint is_suitable) noexcept nogil
    cdef bint write(self, Page* page, uint64_t target, char* source, uint64_t size) noexcept nogil
    cdef void drop(self, Page* page) noexcept nogil
