from libc.stdint cimport int64_t, uint32_t
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.stream.recv_buffer cimport RecvBuffer
from pinwire._transport.stream.keepalive cimport Keepalive
from pinwire._transport.link cimport Link
from pinwire._transport.stream.send_buffer cimport SendBuffer
from pinwire._transport.stream.waker cimport Waker

cdef enum:
    # How many ns a close waits for the peer's reply before it settles for TCP's acknowledgement.
    REPLY_TIMEOUT = 50000000

cdef class StreamLink(Link):
    cdef RecvBuffer incoming
    cdef SendBuffer outgoing
    cdef size_t buffers_size
    cdef Waker waker
    cdef Keepalive silence
    cdef FaultInjector full_ring
    cdef uint32_t noted_state
    cdef bint wrote
    cdef int64_t parted_at  # when the end of our stream was queued, or 0
    cdef bint half_closed

    cdef int open(
        self, object sock, int descriptor, double peer_timeout, object faults, size_t headroom
    ) except -1
    cdef void close(self) noexcept
    cdef bint refuses_room(self) noexcept nogil
    cdef void send_rest(self) noexcept nogil
    cdef void end_sending(self) noexcept nogil
    cdef bint poll_buffered(self) noexcept nogil
    cdef void part(self) noexcept nogil
    cdef bint is_acknowledged(self) noexcept nogil
