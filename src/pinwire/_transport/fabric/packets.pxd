from libc.stdint cimport uint16_t, uint32_t, uint64_t
from pinwire._transport.fabric.domain cimport MAX_NAME, FabricDomain, Port
from pinwire._transport.fabric.ofi cimport fi_context2, fi_cq_data_entry, fid_mr
from pinwire._util.fault cimport FaultInjector

cdef enum:
    PACKET = 16384  # the most that ofi_rxm sends eagerly
    PINNED_PACKET = 8192  # on a card, where each connection pins all its buffers
    INBOUND = 64
    KEPT = 64  # outbound BYTES buffers, each kept until the peer has read it
    OUTBOUND = 68
    WINDOW = 56  # the most BYTES packets that may be unread; other kinds use the rest of INBOUND
    MAX_INJECTED = 128
    MAX_ASKS = 64
    MAX_READS = 64

# The values of `PacketHeader.kind`.
cdef enum:
    BYTES
    NOTHING  # carries only the header
    NAME     # carries the address of the sender's port for reads
    READY    # carries the same address, once that port is connected
    ASK      # carries a ReadRequest

cdef struct PacketHeader:
    uint64_t token  # a secret from the handshake, since anyone can send to a provider's port
    uint64_t epoch  # the upper 32 bits number the current port for reads
    uint16_t taken  # how many BYTES packets the sender of this header has read in all
    uint16_t sent   # and how many it had sent before this one
    uint32_t kind

cdef struct Slot:
    fi_context2 context  # comes first, so that a completion's context points to its slot
    char* data
    uint32_t start, end  # the offsets of the unread bytes
    bint busy            # the buffer is posted to the provider
    bint counted
    uint16_t number      # of a BYTES packet that has arrived

cdef struct Name:
    uint64_t port
    int kind
    size_t size
    char bytes[<int>MAX_NAME]

# Asks the peer to emulate a read with a write. Each address is in the form that its key requires.
cdef struct ReadRequest:
    uint64_t port
    uint64_t number
    uint64_t size
    uint64_t source, source_key
    uint64_t target, target_key

cdef class Packets:
    cdef FabricDomain domain
    cdef Port port
    cdef char* memory
    cdef size_t packet_size, memory_size
    cdef char* spare  # one more registered buffer
    cdef fid_mr* region
    cdef void* descriptor
    cdef Slot inbound[<int>INBOUND]
    cdef Slot outbound[<int>OUTBOUND]
    cdef uint64_t first, posted  # inbound slots, counted from the start
    cdef uint64_t others         # the number of packets sent that were not BYTES
    cdef uint64_t written, read_so_far
    cdef uint64_t token, peer_token
    cdef uint16_t sent, acknowledged, taken, reported
    # The number of unread packets, up to the last that was too large to inject.
    cdef uint32_t large_unread
    cdef uint32_t in_flight
    cdef size_t most_injected
    cdef bint refused  # the provider returned FI_EAGAIN, and no event will say when to retry
    cdef FaultInjector losses
    cdef bint has_heard
    cdef uint64_t completions
    cdef uint64_t sends_ended
    cdef int error  # an errno, once the provider has lost the peer
    cdef uint64_t epoch, told_epoch, peer_epoch
    cdef Name peer_name
    cdef ReadRequest asks[<int>MAX_ASKS]
    cdef uint64_t asks_heard, asks_served
    # The completions of the port for reads, if it borrows this port's queue.
    cdef fi_cq_data_entry ended_reads[<int>MAX_READS]
    cdef int ended_read_count, read_error

    cdef uint64_t write(self, char* data, uint64_t size) noexcept nogil
    cdef uint64_t read(self, char* into, uint64_t size) noexcept nogil
    cdef bint post(self, int kind, char* data, size_t size) noexcept nogil
    cdef char* copy_unread(self, char* end) noexcept nogil
    cdef void poll(self) noexcept nogil
    cdef int reap(self) noexcept nogil
    cdef void tidy(self) noexcept nogil
    cdef void arrive(self, Slot* slot, size_t size) noexcept nogil
    cdef bint is_readable(self) noexcept nogil
    cdef bint is_writable(self) noexcept nogil
    cdef void close(self) noexcept nogil
