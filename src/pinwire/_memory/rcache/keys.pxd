from libc.stdint cimport uint64_t

# The kinds of key. Each is a separate address space in the index.
cdef enum:
    SPAN
    DMABUF

cdef struct KeyRange:
    int kind
    uint64_t start
    uint64_t end

cdef class Span:
    cdef readonly uint64_t address
    """Where the memory starts."""
    cdef readonly uint64_t length
    """Its size in bytes."""

cdef class DmaBuf:
    cdef readonly int fd
    """The file descriptor of the dma-buf."""
    cdef readonly uint64_t offset
    """Where the memory starts in the dma-buf."""
    cdef readonly uint64_t length
    """Its size in bytes."""
    cdef readonly uint64_t base_address
    """The address at which the dma-buf starts."""

cdef object locate(object key, uint64_t page_size, KeyRange* extent)
cdef bint is_on_device(object holder, KeyRange* extent) except -1
cdef object whole_number(str name, object value)
