from pinwire._queue.memory.heap cimport Heap

cdef int watch(Heap heap, int fd) except -1
cdef int append_and_ring(Heap heap, int fd, unsigned int block_id) except -1
cdef int settle(Heap heap, int fd) except -1
