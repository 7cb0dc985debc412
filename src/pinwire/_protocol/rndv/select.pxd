from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel, Op

cdef void start_transfers(Channel channel) noexcept nogil

cdef void start(Channel channel, Op* op) noexcept nogil
cdef void pick_for_private(Channel channel, uint64_t runs) noexcept nogil
cdef bint suits_split(Channel channel) noexcept nogil
cdef bint read_chart(Channel channel) noexcept nogil
cdef int wanted_cma(Channel channel, int flags) noexcept nogil
