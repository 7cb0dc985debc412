from libc.stdint cimport uint32_t
from pinwire._transport.link cimport LANES, MAX_GRANTED_RUNS, SLOTS
from pinwire._transport.shm.ring cimport Tail
from posix.uio cimport iovec

cdef enum:
    MESSAGES_SIZE = 320 << 10  # four messages of 64 KiB, wherever the ring stands
    CONTROL_SIZE = 16 << 10
    BULK_SIZE = 512 << 10

cdef struct Grant:
    uint32_t state
    char padding[124]
    iovec runs[<int>MAX_GRANTED_RUNS]

# What one end writes, and the words that it waits on. Groups that change at different times
# lie two cache lines apart, since processors fetch lines in pairs.
cdef struct Side:
    uint32_t peer_state
    uint32_t claimed
    uint32_t copies     # of this end, while it is unused, that nobody has closed
    uint32_t core       # 1 + the core that it last waited on
    uint32_t left       # the pair's creator has closed its copy of this end, or exited normally
    char padding1[108]
    uint32_t alert      # who sleeps or watches; also the futex
    char padding2[124]
    uint32_t async_armed  # urgent frames are to call the progress thread
    char padding3[124]
    Tail tails[<int>LANES]
    Grant grant
    uint32_t busy       # a receive may be posted; seldom read
    char padding4[124]
    char messages[<int>MESSAGES_SIZE]
    char control[<int>CONTROL_SIZE]
    char bulk[<int>BULK_SIZE]
    uint32_t slots[<int>SLOTS]

cdef class End:
    cdef bint is_ours  # this copy has claimed it
    cdef readonly object socket
    cdef readonly int memory, event_fd, peer_event_fd, side
    cdef Side* sides
    cdef uint32_t generation

    cdef Side* own(self) except NULL
    cdef Side* take_mapping(self) except NULL
