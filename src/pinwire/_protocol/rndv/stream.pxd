from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    MIN_ZCOPY = 32 << 10  # fewer bytes, in as many runs as one call takes, are copied
    NO_ROOM = -1

cdef bint write_stream(Channel channel) noexcept nogil
cdef uint64_t recv_zcopy(Channel channel, Op* op) noexcept nogil
