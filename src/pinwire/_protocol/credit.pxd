from pinwire._protocol.channel cimport Channel, Envelope

cdef void hold(Channel channel, Envelope* envelope) noexcept nogil
cdef void unhold(Channel channel, Envelope* envelope) noexcept nogil
cdef bint is_due(Channel channel) noexcept nogil
cdef void start(Channel channel) noexcept nogil
