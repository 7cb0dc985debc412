from pinwire._protocol.state cimport Channel

cdef bint stop_receiving(Channel channel) noexcept nogil
cdef void shut(Channel channel, bint complete) noexcept nogil
cdef bint abandon(Channel channel) noexcept nogil
