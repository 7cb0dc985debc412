cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._memory.host.heap cimport SizeClass
from pinwire._memory.array.layout cimport MAX_AXES
from pinwire._memory.host.allocation cimport Holder

cdef struct Shape:
    int ndim
    uint64_t nbytes
    int64_t lengths[<int>MAX_AXES]

cdef class Pool:
    cdef SizeClass* size_class
    cdef Shape shape
    cdef object dtype
    cdef uint64_t count
    cdef uint32_t generation

    cdef int open(self) except -1
    cdef Holder wait(self, int64_t deadline)
