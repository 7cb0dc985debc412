from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.match_queue cimport Selector, Tag

# A message that is one frame. In the ring, the peer can still write to its bytes.
cdef struct Whole:
    Tag tag
    char* header
    char* data
    uint32_t header_size
    uint32_t nbytes

cdef int send(Channel channel, Whole* message) noexcept nogil
cdef bint await_frame(Channel channel) noexcept nogil
cdef bint look(Channel channel, Selector* selector, Whole* message) noexcept nogil
cdef int take(Channel channel, Whole* message) noexcept nogil
cdef void leave(Channel channel) noexcept nogil


cdef inline bint is_usable(Channel channel) noexcept nogil:
    # No message is older than the next frame, and no receive older than the caller's.
    return not (
        channel.pending | channel.queued | channel.closing | channel.error | channel.pending_error
        | channel.has_work | <size_t>channel.arriving | <size_t>channel.bundle
    )
