# The shared memory of a group's ranks on one host. Any rank can write anywhere in it, so nothing
# that is read from it is trusted.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._linux.liveness cimport LivenessPage
from pinwire._linux.syscalls cimport pthread_t

cdef enum:
    RANK_WORDS = 64  # a bit for each of up to 4,096 ranks
    PAGE = 4096
    BUFFER_SIZE = 512 << 10
    SLOT_SIZE = <int>PAGE + 2 * <int>BUFFER_SIZE
    INLINE_SIZE = 32  # a payload of up to this size shares the cache line of its round's number
    UNIT = 2 << 20    # the file is reserved in these units, each of which holds a slot

# One process of the host, at the start of the file.
cdef struct RankProcess:
    LivenessPage life
    int64_t pid
    char padding[96]

# What a rank publishes for one round. The other ranks poll `round`.
cdef struct Stamp:
    uint32_t round
    uint32_t flags
    uint64_t signature
    uint64_t balance
    int64_t core
    char data[<int>INLINE_SIZE]
    char padding[64]  # processors fetch cache lines in pairs

# Why a group's collectives fail, from the one numbered `first_call` on.
cdef struct GroupFault:
    uint64_t kind
    uint64_t first_call
    uint64_t ranks[<int>RANK_WORDS]

# A rank's part of a segment. Two buffers follow its page, and the rounds use them in turn.
cdef struct RankSlot:
    Stamp stamps[2]
    uint64_t entered        # the number of the latest collective that the rank has begun
    uint64_t finished       # and of the latest that it has finished
    char padding[112]
    uint32_t fault_version  # odd while `fault` is being written
    uint32_t is_broken
    uint32_t is_closed
    uint32_t is_dropped     # set by the other ranks, when they shrink the group without this one
    GroupFault fault

# The first page of a segment.
cdef struct SegmentHeader:
    uint32_t sleepers  # a futex word: odd while a rank sleeps, and raised by each wake-up
    uint32_t alert     # set once any rank has published a fault
    uint32_t inquiry   # the collective for which a rank has asked the other hosts who is late

cdef class HostFile:
    cdef readonly int fd
    cdef uint32_t generation
    cdef char* table
    cdef size_t table_size
    cdef int size
    cdef RankProcess* own
    cdef uint64_t nonce
    cdef uint32_t stop
    cdef pthread_t thread
    cdef bint has_thread

cdef class GroupSegment:
    cdef HostFile file
    cdef SegmentHeader* header
    cdef size_t length
    cdef int64_t offset


cdef inline RankProcess* process_of(HostFile file, int rank) noexcept nogil:
    return <RankProcess*>(file.table + PAGE) + rank


cdef inline RankSlot* slot_of(SegmentHeader* header, int index) noexcept nogil:
    return <RankSlot*>(<char*>header + PAGE + <size_t>index * SLOT_SIZE)
