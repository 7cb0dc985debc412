from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    LEAST_POURED = 32 << 10  # fewer bytes, in as many runs as one call takes, are copied
    NO_ROOM = -1

cdef bint write_stream(Channel channel) noexcept nogil
cdef uint64_t take_poured(Channel channel, Op* op) noexcept nogil

cdef int64_t pour(Channel channel, Op* op, uint64_t left) noexcept nogil
cdef int64_t write_chunk(Channel channel, Op* op, uint64_t left) noexcept nogil
