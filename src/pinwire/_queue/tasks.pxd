from libc.stdint cimport uint32_t
from pinwire._queue.memory.header cimport Block
from pinwire._queue.memory.heap cimport Heap

cdef class Tally:
    cdef Heap heap
    cdef Block* block  # its tag is the count

    cdef uint32_t take(self) except? 0

cdef Tally open_tally(Heap heap)
cdef int finish(Heap heap, Tally tally) except -1
cdef int are_done(Heap heap) except -1
