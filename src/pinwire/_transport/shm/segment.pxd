from libc.stdint cimport uint32_t
from pinwire._transport.link cimport LANES, MAX_GRANTED_RUNS, SLOTS
from pinwire._transport.shm.ring cimport Tail
from posix.uio cimport iovec

cdef enum:
    MESSAGES_SIZE = 320 << 10  # fits four messages of 64 KiB, wherever the ring wraps
    CONTROL_SIZE = 16 << 10
    BULK_SIZE = 512 << 10

cdef struct Grant:
    uint32_t state
    uint32_t count  # of `runs`
    char padding[120]
    iovec runs[<int>MAX_GRANTED_RUNS]

# What one end writes, and the words that it waits on. Groups that change at different times
# lie two cache lines apart, since processors fetch lines in pairs.
cdef struct Side:
    uint32_t peer_state
    uint32_t claimed
    uint32_t copies  # how many copies of this unused end have not been closed
    uint32_t core    # 1 + the core that this end last waited on
    uint32_t left    # the pair's creator has closed its copy of this end, or exited normally
    char padding1[108]
    uint32_t alert        # flags for sleepers and watchers; also the futex word
    uint32_t awaits_call  # the handler thread is to be signalled at the next call
    char padding2[120]
    uint32_t async_armed  # urgent frames must wake the progress thread
    char padding3[124]
    Tail tails[<int>LANES]
    Grant grant
    uint32_t busy  # this end may have a receive posted; the peer seldom reads it
    char padding4[124]
    char messages[<int>MESSAGES_SIZE]
    char control[<int>CONTROL_SIZE]
    char bulk[<int>BULK_SIZE]
    uint32_t slots[<int>SLOTS]

cdef class End:
    cdef bint is_ours  # this copy has claimed the end
    cdef readonly object socket
    cdef readonly int memory, event_fd, peer_event_fd, side
    cdef Side* sides
    cdef uint32_t generation

    cdef Side* own(self) except NULL
    cdef Side* take_mapping(self) except NULL
