from pinwire._protocol.state cimport Channel, Envelope

cdef void begin(Channel channel, Envelope* envelope) noexcept nogil
cdef void end(Channel channel) noexcept nogil
