from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._queue.memory.heap cimport QueueHeap

cdef enum:
    MAX_IDLE_BYTES = 48 << 20  # what a drained queue keeps for its next items

cdef uint32_t claim(QueueHeap heap, uint32_t bits) except 0
cdef uint32_t allocate(QueueHeap heap, uint64_t size) except 0
cdef int release(QueueHeap heap, uint32_t block_id) except -1
cdef int recover(QueueHeap heap, uint32_t block_id) except -1
cdef int trim(QueueHeap heap, int64_t kept, uint32_t in_use) except -1
cdef list take_over(QueueHeap heap, uint32_t member)
