cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._memory.host.heap cimport Shelf
from pinwire._memory.array.layout cimport MOST_AXES
from pinwire._memory.host.allocation cimport Holder

cdef struct Shape:
    int ndim
    uint64_t nbytes
    int64_t lengths[<int>MOST_AXES]

cdef class Pool:
    cdef Shelf* shelf
    cdef Shape shape
    cdef object dtype
    cdef uint64_t count
    cdef uint32_t generation

    cdef int open(self) except -1
    cdef Holder wait(self, int64_t deadline)

cdef object own_copy(cnp.dtype dtype)
cdef object read_dtype(object dtype)
cdef int read_shape(Shape* shape, object value, int64_t itemsize) except -1
cdef object array_of(Holder holder, Shape* shape, object dtype)
cdef int look_after_heap() except -1
