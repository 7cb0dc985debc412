from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Spin
from pinwire._queue.memory.heap cimport QueueHeap

# What is awaited.
cdef enum:
    ITEM
    ROOM
    ALL_DONE

# How a wait ends.
cdef enum:
    TIMED_OUT
    READY
    HUNG_UP

cdef int wait(QueueHeap heap, Spin* spinning, int awaited, int64_t deadline, int peer) except -1
cdef bint has_hung_up(int peer) noexcept nogil
cdef int64_t read_deadline(object timeout) except -1
