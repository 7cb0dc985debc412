from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._queue.memory.header cimport Root

cdef enum:
    ROOT_SIZE = 16384

cdef class Segment:
    cdef object descriptor
    cdef int fd
    cdef Root* root
    cdef uint32_t member      # this process's number
    cdef int64_t generation   # the fork generation in which it joined, or -1
    cdef void* membership     # the mapping that keeps its lock

    cpdef uint32_t new_member(self) noexcept
    cpdef void join(self, uint32_t member) noexcept
    cdef int open_as(self, uint32_t member) noexcept
    cdef bint has_left(self, uint32_t member) noexcept
    cdef uint32_t extend(self, uint64_t size) except 0

cdef bint is_unlocked(int fd, int64_t byte) noexcept nogil
