from pinwire._protocol.channel cimport Channel, Op

cdef void start_transfers(Channel channel) noexcept nogil

cdef void start(Channel channel, Op* op) noexcept nogil
