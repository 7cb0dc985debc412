from pinwire._protocol.channel cimport Channel

cdef void update(Channel channel) noexcept nogil
cdef void watch(Channel channel) noexcept nogil
