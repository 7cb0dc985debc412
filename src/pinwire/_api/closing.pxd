from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint

cdef class Closer:
    cdef readonly Endpoint endpoint
    cdef bint has_joined

    cdef int wait(self, int64_t deadline) except -1
