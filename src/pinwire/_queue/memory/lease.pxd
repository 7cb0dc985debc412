from libc.stdint cimport uint32_t, uint64_t
from pinwire._queue.memory.heap cimport QueueHeap

cdef class BlockLease:
    cdef object __weakref__
    cdef QueueHeap heap
    cdef uint32_t block_id
    cdef uint32_t generation
    cdef char* data
    cdef uint64_t length
    cdef uint64_t offset
    cdef bint is_private

    cdef int make_private(self) except -1
    cdef int give_back(self) except -1

cdef BlockLease lease(QueueHeap heap, uint32_t block_id)
cdef int close_heap(QueueHeap heap) except -1
