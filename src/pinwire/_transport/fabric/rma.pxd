from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.fabric.domain cimport FabricDomain, Port
from pinwire._transport.fabric.ofi cimport fi_context2, fid_mr
from pinwire._transport.fabric.packets cimport MAX_READS, Packets
from pinwire._transport.fabric.wait_set cimport FabricWaitSet
from pinwire._transport.mr_set cimport Registered

cdef enum:
    MAX_PENDING_BYTES = 8 << 20  # bounds the work of one call to a software provider
    MAX_FAILURES = 8             # after this many failures in a row, the connection only streams
    MAX_REST_NS = 2_000_000_000
    CONNECTING_NS = 2_000_000_000

cdef struct Read:
    fi_context2 context  # comes first, so that a completion's context points to its read
    fid_mr* region       # set if the target was registered for this read alone
    uint64_t size
    bint busy

cdef class Reads:
    cdef FabricDomain domain
    cdef Packets packets
    cdef Port port
    cdef Read reads[<int>MAX_READS]
    cdef uint32_t pending
    cdef uint64_t ended, nbytes, pending_bytes, restarts
    cdef uint32_t readable  # rendezvous messages of this epoch that the peer may be reading
    cdef int told           # NAME or READY, whichever was last sent for this port, or 0
    cdef bint dials, knows_peer, has_dialled
    cdef fi_context2 greeting
    # For `read_by_write`: `asks` means that this side requests writes in place of reads, and
    # `pushes` that it serves such requests.
    cdef bint asks, pushes
    cdef int failures
    # After frequent withdrawals, remote reads pause until `rests_until`.
    cdef int64_t rest, rests_until
    cdef int64_t refused_since  # when reads began to be refused, or 0 if the last one was accepted
    cdef FaultInjector errors
    cdef FabricWaitSet wait_set

    cdef bint open(self) noexcept nogil
    cdef void advance(self, bint thorough) noexcept nogil
    cdef bint is_busy(self) noexcept nogil
    cdef bint is_ready(self) noexcept nogil
    cdef int start(
        self, char* target, uint64_t size, Registered* local, uint64_t source, uint64_t key
    ) noexcept nogil
    cdef ssize_t ask(self, Read* read, char* target, uint64_t source, uint64_t key) noexcept nogil
    cdef void follow(self) noexcept nogil
    cdef void end(self, Read* read) noexcept nogil
    cdef int64_t allow_reads(self) noexcept nogil
    cdef void give_up(self) noexcept nogil
    cdef void fail(self) noexcept nogil
    cdef void withdraw(self) noexcept nogil
    cdef void restart(self) noexcept nogil
    cdef void enter(self, uint64_t epoch) noexcept nogil
    cdef int refuse(self) noexcept nogil
    cdef void connect(self) noexcept nogil
    cdef void tell(self) noexcept nogil
    cdef bint is_connecting(self) noexcept nogil
    cdef bint is_dialling(self) noexcept nogil
    cdef void close(self) noexcept nogil
