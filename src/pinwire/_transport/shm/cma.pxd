from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._linux.liveness cimport LivenessPage
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.shm.segment cimport Grant
from posix.uio cimport iovec

cdef struct CmaPeer:
    int pid             # reported by the kernel; 0 if the peer is outside our PID namespace
    LivenessPage* life  # NULL until the peer's greeting has been read
    bint probed
    int obstacle
    FaultInjector errors

# The low bits of a grant's state. The other bits hold the number of the attempt.
cdef enum:
    IDLE = 0
    GRANTED = 1
    WRITING = 2
    PHASE = 3

cdef int read_verified(
    int pid, LivenessPage* life, void* target, uint64_t source, uint64_t size
) noexcept nogil
cdef int64_t pull(
    CmaPeer* peer, iovec* local, uint64_t local_count, iovec* remote, uint64_t remote_count
) noexcept nogil
cdef int grant(CmaPeer* peer, Grant* own, uint32_t attempt, iovec* runs, uint64_t count) noexcept nogil
cdef bint recall(Grant* own) noexcept nogil
cdef void revoke(CmaPeer* peer, Grant* own) noexcept nogil
cdef int64_t push(
    CmaPeer* peer, Grant* theirs, uint32_t attempt, iovec* local, uint64_t count
) noexcept nogil
