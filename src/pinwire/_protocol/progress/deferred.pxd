from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    MOST_POLLED = 64       # operations of one list in one pass
    SHORTEST_NAP = 5000    # ns
    LONGEST_NAP = 1000000

cdef void poll(Channel channel) noexcept nogil
cdef int64_t nap(Channel channel) noexcept nogil

cdef void poll_sends(Channel channel, int space) noexcept nogil
cdef void poll_receives(Channel channel) noexcept nogil
cdef bint is_due(Op* op) noexcept nogil
cdef void stage(Channel channel, Op* op) noexcept nogil
