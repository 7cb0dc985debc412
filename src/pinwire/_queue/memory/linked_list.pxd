from libc.stdint cimport uint32_t, uint64_t
from pinwire._queue.memory.heap cimport Heap

cdef int append(Heap heap, uint32_t block_id) except -1
cdef uint32_t take(Heap heap) except? 0
cdef int is_empty(Heap heap) except -1
cdef uint64_t* end_of_empty(Heap heap, uint64_t* value) except? NULL
cdef int is_full(Heap heap) except -1
cdef int count(Heap heap) except -1
cdef uint32_t appended(Heap heap) except? 0
