from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op
from pinwire._protocol.rndv.method cimport Method, RndvTransfer

cdef enum:
    MIN_ZCOPY = 32 << 10  # if one call would send fewer bytes than this, they are copied
    # These are returned instead of a byte count.
    FULL = -1
    FAILED = -2

cdef class Stream(Method):
    pass

cdef void request(
    Channel channel, RndvTransfer* transfer, int method, uint64_t size, int reason
) noexcept nogil
cdef void prefill(Channel channel, Op* op) noexcept nogil
cdef uint64_t take_data(
    Channel channel, RndvTransfer* transfer, char* frame, uint32_t size
) noexcept nogil


cdef inline uint64_t zcopy_left(Channel channel) noexcept nogil:
    # Returns how many bytes of a zero-copy send still follow the DATA frame that was just peeked.
    return 0 if channel.link.zcopy is None else channel.link.zcopy.left
