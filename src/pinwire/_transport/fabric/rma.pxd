from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.fabric.domain cimport FabricDomain, Port
from pinwire._transport.fabric.ofi cimport fi_context2, fid_mr
from pinwire._transport.fabric.packets cimport Packets
from pinwire._transport.fabric.wait_set cimport FabricWaitSet
from pinwire._transport.mr_set cimport Registered

cdef enum:
    MAX_READS = 64
    MAX_PENDING_BYTES = 8 << 20  # bounds the work of one call to a software provider
    MAX_FAILURES = 8  # in a row, after which the connection only streams
    MAX_REST_NS = 2_000_000_000
    CONNECTING_NS = 2_000_000_000

cdef struct Read:
    fi_context2 context  # first, so that a completion names its read
    fid_mr* region       # where the target was registered for this read alone
    uint64_t size
    bint busy

cdef class Reads:
    cdef FabricDomain domain
    cdef Packets packets
    cdef Port port
    cdef Read reads[<int>MAX_READS]
    cdef uint32_t pending
    cdef uint64_t ended, nbytes, pending_bytes, restarts
    cdef uint32_t readable  # offers of this epoch that the peer may be reading
    cdef int told        # the last kind of name that was sent
    cdef bint dials, knows_peer, has_dialled
    cdef fi_context2 greeting
    cdef bint asks, pushes  # this side's reads are pushed; it serves those of a peer that asks
    cdef int failures
    cdef int64_t rest, rests_until  # no offers are shown, after many were withdrawn
    cdef int64_t refused_since  # 0 unless the provider has turned the last read away
    cdef FaultInjector errors
    cdef FabricWaitSet sentry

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
    cdef bint is_dialling(self) noexcept nogil
    cdef void close(self) noexcept nogil
