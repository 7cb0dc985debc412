from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel

cdef enum:
    MAX_POLLED = 64           # the most operations of one list that one pass polls
    MIN_POLL_INTERVAL = 5000  # ns
    MAX_POLL_INTERVAL = 1000000

cdef void poll(Channel channel) noexcept nogil
cdef int64_t poll_interval(Channel channel) noexcept nogil
