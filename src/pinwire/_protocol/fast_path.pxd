from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.match_queue cimport Selector, Tag
from pinwire._protocol.wire cimport USER

# A message that fits in one frame. While it is in the ring, the peer can still overwrite it.
cdef struct Whole:
    Tag tag
    char* header
    char* data
    uint32_t header_size
    uint32_t nbytes

cdef int send(Channel channel, Whole* messages, int count) noexcept nogil
cdef bint await_frame(Channel channel) noexcept nogil
cdef bint look(Channel channel, Selector* selector, Whole* message) noexcept nogil
cdef int take(Channel channel, Whole* message) noexcept nogil
cdef void leave(Channel channel) noexcept nogil


cdef inline bint is_usable(Channel channel) noexcept nogil:
    # Whether a receive may bypass matching: no USER message is queued ahead of the next frame, and
    # no earlier receive could take it. The handler thread's receive is in another space.
    return channel.pending == channel.receiving.handler_receives and not (
        <size_t>channel.receiving.matchers[<int>USER].messages.nodes.first
        | channel.closing | channel.error | channel.pending_error | channel.has_work
        | <size_t>channel.receiving.arriving | <size_t>channel.receiving.bundle
    )
