from libc.stdint cimport int64_t, uint32_t
from pinwire._util.fault cimport Dice
from pinwire._transport.stream.recv_buffer cimport Inflow
from pinwire._transport.stream.keepalive cimport Pulse
from pinwire._transport.link cimport Link
from pinwire._transport.stream.send_buffer cimport Outflow
from pinwire._transport.stream.waker cimport Waker

cdef enum:
    REPLY_PATIENCE = 50000000  # ns; after it the word of the peer's kernel is enough for a close

cdef class StreamLink(Link):
    cdef Inflow incoming
    cdef Outflow outgoing
    cdef size_t buffers_size
    cdef Waker waker
    cdef Pulse pulse
    cdef Dice full_ring
    cdef uint32_t noted_fate
    cdef bint wrote
    cdef int64_t parted_at  # when our last word was queued, or 0
    cdef bint half_closed

    cdef int open(
        self, object sock, int descriptor, double peer_timeout, object faults, size_t headroom
    ) except -1
    cdef void close(self) noexcept
    cdef bint refuses_room(self) noexcept nogil
    cdef void send_rest(self) noexcept nogil
    cdef void end_sending(self) noexcept nogil
    cdef bint has_news_in_hand(self) noexcept nogil
    cdef void part(self) noexcept nogil
    cdef bint is_acknowledged(self) noexcept nogil

cdef bint means_silence(int error) noexcept nogil
