from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.link cimport FRAME_ALIGNMENT
from pinwire._transport.stream.framing cimport Prefix
from pinwire._transport.stream.layer cimport Layer
from posix.uio cimport iovec

cdef enum:
    IN_CAPACITY = 128 << 10  # more than the largest frame
    LONG_READ = 80 << 10     # a whole message of 64 KiB
    SHORT_READ = 8 << 10

# The bytes from `head` to `tail` have been read from the kernel and not yet consumed. `ready`,
# `in_layer`, `readable` and `peer_state` are also read without the lock.
cdef struct RecvBuffer:
    int fd
    Layer* layer  # or NULL, if the bytes come from the socket as they are
    char* data
    uint32_t head
    uint32_t tail
    Prefix prefix      # the prefix of the next frame
    uint32_t ready     # that frame is whole, or part of its zero-copy payload is buffered
    uint32_t in_layer  # the layer has more, of which the socket shows nothing
    uint32_t readable  # the kernel or the layer may have more
    uint32_t peer_state
    uint64_t zcopy_left
    bint expects_zcopy  # a zero-copy frame is likely next, so reads into the buffer stay short
    bint ended
    int error
    char zcopy_frame[<int>FRAME_ALIGNMENT]

cdef char* next_frame(RecvBuffer* buffer) noexcept nogil
cdef void consume(RecvBuffer* buffer) noexcept nogil
cdef uint64_t recv_zcopy(RecvBuffer* buffer, iovec* runs, uint64_t count) noexcept nogil
cdef void discard(RecvBuffer* buffer) noexcept nogil

cdef void parse(RecvBuffer* buffer) noexcept nogil
