from libc.stdint cimport uint32_t, uint64_t
from pinwire._queue.memory.heap cimport QueueHeap

cdef int append(QueueHeap heap, uint32_t block_id) except -1
cdef uint32_t take(QueueHeap heap) except? 0
cdef int is_empty(QueueHeap heap) except -1
cdef uint64_t* end_of_empty(QueueHeap heap, uint64_t* value) except? NULL
cdef int is_full(QueueHeap heap) except -1
cdef int count(QueueHeap heap) except -1
cdef uint32_t appended(QueueHeap heap) except? 0
