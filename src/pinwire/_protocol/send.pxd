from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

# An eager payload in this size range is copied by whichever method has been faster.
cdef enum:
    MIN_TIMED = 16 << 10
    MAX_TIMED = 256 << 10  # a longer one would seldom fit the lane

cdef uint64_t cost_of(Channel channel, Op* op) noexcept nogil
cdef void write_messages(Channel channel) noexcept nogil
cdef void end_send(Channel channel, Op* op, int error) noexcept nogil
cdef void end_sends(Channel channel, int error) noexcept nogil
