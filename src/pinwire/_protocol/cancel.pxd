from pinwire._protocol.channel cimport Channel, Envelope

cdef void start(Channel channel, Envelope* envelope) noexcept nogil
cdef void end(Channel channel) noexcept nogil
