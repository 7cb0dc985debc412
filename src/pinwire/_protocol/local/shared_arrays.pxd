from libc.stdint cimport uint32_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef bint write_loans(Channel channel, Op* op) noexcept nogil
cdef void write_freed(Channel channel) noexcept nogil
cdef bint on_frame(Channel channel, int kind, char* frame, uint32_t size) noexcept nogil
cdef void end(Channel channel) noexcept nogil
cdef void revoke_loans(Channel channel, Op* op) noexcept nogil


cdef inline bint is_provisional(Op* op) noexcept nogil:
    # Whether withdrawing the send frees its views at once, even if the peer is stopped.
    return op.send.replaces and op.send.is_rndv and op.viewed
