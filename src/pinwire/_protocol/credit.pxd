from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope

cdef void hold(Channel channel, Envelope* envelope) noexcept nogil
cdef void unhold(Channel channel, Envelope* envelope) noexcept nogil
cdef bint is_due(Channel channel) noexcept nogil
cdef void start(Channel channel) noexcept nogil
cdef void return_credit(Channel channel, uint64_t cost) noexcept nogil
