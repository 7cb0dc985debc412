from libc.stdint cimport uint32_t
from pinwire._queue.memory.header cimport ItemBlock
from pinwire._queue.memory.heap cimport QueueHeap

cdef class TaskCounts:
    cdef QueueHeap heap
    cdef ItemBlock* block  # its tag is the count

    cdef uint32_t take(self) except? 0

cdef TaskCounts open_tally(QueueHeap heap)
cdef int finish(QueueHeap heap, TaskCounts tally) except -1
cdef int are_done(QueueHeap heap) except -1
