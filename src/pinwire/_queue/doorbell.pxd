from pinwire._queue.memory.heap cimport QueueHeap

cdef int watch(QueueHeap heap, int fd) except -1
cdef int append_and_ring(QueueHeap heap, int fd, unsigned int block_id) except -1
cdef int settle(QueueHeap heap, int fd) except -1
