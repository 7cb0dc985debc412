# Frames on a byte stream. All lanes share it, so frames arrive in the order they were committed.

from libc.stdint cimport uint16_t, uint32_t

cdef struct Prefix:
    uint16_t size         # the size of the frame
    uint16_t kind         # its lane, or PEER_STATE plus the sender's new state
    uint32_t zcopy_bytes  # bytes of payload that follow the frame, and pass through no buffer

cdef enum:
    PEER_STATE = 16
    MAX_ZCOPY = 1 << 20


cdef inline uint32_t footprint(Prefix prefix) noexcept nogil:
    # Returns the length without the zero-copy payload. Padding comes before that payload, so that
    # the next prefix is aligned.
    return ((sizeof(Prefix) + prefix.size + prefix.zcopy_bytes + 7) & ~7) - prefix.zcopy_bytes
