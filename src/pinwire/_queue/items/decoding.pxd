from libc.stdint cimport uint32_t
from pinwire._queue.memory.heap cimport QueueHeap

cdef object decode(QueueHeap heap, uint32_t block_id, object cells)
cdef bytes read_raw(QueueHeap heap, uint32_t block_id)
