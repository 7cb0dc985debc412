from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._transport.fabric.domain cimport FabricDomain
from pinwire._transport.fabric.packets cimport Packets
from pinwire._transport.fabric.rma cimport Reads
from pinwire._transport.fabric.wait_set cimport FabricWaitSet
from pinwire._transport.stream.recv_buffer cimport RecvBuffer
from pinwire._transport.stream.send_buffer cimport SendBuffer

cdef enum:
    HEADROOM = 1 << 20     # space before the send buffer, for packets that are resent on the socket
    LISTEN_EVERY = 500000  # ns between polls of the socket, for a caller that never sleeps
    MIN_NAP = 50000
    MAX_NAP = 10000000

# Times a counter of completions while operations are pending.
cdef struct Stall:
    uint64_t count
    int64_t since  # when `count` was first seen with something pending, or 0

cdef class FabricStream:
    cdef FabricDomain domain
    cdef Packets packets
    cdef Reads reads
    cdef FabricWaitSet wait_set
    cdef RecvBuffer* incoming  # both buffers belong to the link
    cdef SendBuffer* outgoing
    cdef bint sends_by_socket, receives_by_socket, has_ended
    cdef uint64_t resent_from  # the stream offset at which the peer's data on the socket starts
    cdef uint32_t resent_from_size
    cdef int64_t listen_at, active_at
    cdef bint called  # the socket has something to read
    cdef uint64_t noted_reads
    cdef Stall stalled_sends, stalled_reads

    cdef void progress(self, bint thorough) noexcept nogil
    cdef bint poll(self) noexcept nogil
    cdef void check_path(self, int64_t timeout) noexcept nogil
    cdef void take_note(self) noexcept nogil
    cdef uint64_t state_of_reads(self) noexcept nogil
    cdef void fill(self) noexcept nogil
    cdef void fill_from_packets(self) noexcept nogil
    cdef void listen(self) noexcept nogil
    cdef void drain(self) noexcept nogil
    cdef void divert(self) noexcept nogil
    cdef void leave_fabric(self) noexcept nogil
    cdef bint is_unfinished(self) noexcept nogil
    cdef bint must_retry(self) noexcept nogil
    cdef void arm(self) noexcept nogil
    cdef void release(self) noexcept
