from libc.stdint cimport uint32_t
from pinwire._queue.memory.heap cimport Heap

cdef object decode(Heap heap, uint32_t block_id, object cells)
cdef bytes read_raw(Heap heap, uint32_t block_id)
