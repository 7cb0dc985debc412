from libc.stdint cimport int64_t, uint32_t
from pinwire._protocol.channel cimport Spin
from pinwire._queue.items.encoding cimport Encoded
from pinwire._queue.memory.header cimport ItemBlock
from pinwire._queue.memory.heap cimport QueueHeap
from pinwire._queue.tasks cimport TaskCounts

cdef class Fifo:
    cdef QueueHeap heap
    cdef int side
    cdef readonly object doorbell
    cdef int doorbell_fd
    cdef object mailbox
    cdef Spin spinning
    cdef ItemBlock* receipt
    cdef TaskCounts tally
    cdef object leave_tally
    cdef public uint32_t last_tag

    cdef int join_if_new(self) except -1
    cdef int put(self, object value, bint copy, uint32_t tag, int64_t deadline, int peer) except -1
    cdef int put_raw(self, object data, int peer) except -1
    cdef uint32_t store(self, Encoded item) except 0
    cdef uint32_t store_lending(self, object value) except 0
    cdef int publish(self, uint32_t block_id, int64_t deadline, int peer) except -1
    cdef uint32_t try_take(self) except? 0
    cdef uint32_t take(self, int64_t deadline, int peer) except? 0
    cdef object load(self, uint32_t block_id)
    cdef int poll(self, int64_t deadline, int peer) except -1
