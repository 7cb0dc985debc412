from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._devices.engine cimport Release

cdef enum:
    TIMEOUT = 1000000000  # ns

cdef struct Job:
    Job* next
    Release release
    char* base
    uint64_t length

cdef uint32_t postponed  # the current job is waiting for an idle device, before its driver call
cdef uint32_t exiting    # the process is exiting, so the job must give up that wait
cdef int64_t started_at  # when the thread started

cdef void later(Release release, char* base, uint64_t length) noexcept nogil
cpdef void settle() noexcept nogil
cdef uint64_t ticket() noexcept nogil
cdef bint has_reached(uint64_t ticket) noexcept nogil

cdef extern from "<stdlib.h>" nogil:
    int atexit(void (*handler)() noexcept nogil)
