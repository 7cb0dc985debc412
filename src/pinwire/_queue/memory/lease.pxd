from libc.stdint cimport uint32_t, uint64_t
from pinwire._queue.memory.heap cimport Heap

cdef class Lease:
    cdef object __weakref__
    cdef Heap heap
    cdef uint32_t block_id
    cdef uint32_t generation
    cdef char* data
    cdef uint64_t length
    cdef uint64_t offset
    cdef bint is_private

    cdef int make_private(self) except -1
    cdef int give_back(self) except -1

cdef Lease lease(Heap heap, uint32_t block_id)
cdef int close_heap(Heap heap) except -1
