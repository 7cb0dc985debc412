from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel
from pinwire._transport.link cimport Delivery

cdef bint stop_receiving(Channel channel) noexcept nogil
cdef Delivery part(Channel channel, int64_t timeout_ns) noexcept nogil
cdef void shut(Channel channel, bint complete) noexcept nogil
cdef bint abandon(Channel channel) noexcept nogil
