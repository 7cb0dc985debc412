from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel, Op
from pinwire._transport.link cimport RndvOutcome

# An eager payload of these sizes is written in whichever way has been faster.
cdef enum:
    MIN_TIMED = 16 << 10
    MAX_TIMED = 256 << 10  # a longer one would seldom fit the lane

cdef uint64_t cost_of(Channel channel, Op* op) noexcept nogil
cdef void write_messages(Channel channel) noexcept nogil
cdef void stop_streaming(Channel channel) noexcept nogil
cdef void end_send(Channel channel, Op* op, int error) noexcept nogil
cdef void decide(Channel channel, Op* op, RndvOutcome outcome, int error) noexcept nogil
cdef void end_sends(Channel channel, int error) noexcept nogil
