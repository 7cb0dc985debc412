from libc.stdint cimport uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._transport.shm.cma cimport CmaPeer
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.link cimport LANES, CmaOps, Link
from pinwire._transport.shm.ring cimport Ring
from pinwire._transport.shm.segment cimport Grant, Side

# The low bits of `Side.alert`. The rest counts wake-ups, so that a ticket is never valid twice.
cdef enum:
    SLEEPING = 1
    WATCHING = 2
    WAITING = 3

cdef enum:
    PASSING = 1  # the byte that accompanies a passed descriptor
    MAX_PASSED = 8192

cdef class ShmLink(Link):
    cdef Side* sides
    cdef Side* own
    cdef Side* theirs
    cdef Ring outgoing[<int>LANES]
    cdef Ring incoming[<int>LANES]
    cdef CmaPeer peer
    cdef FaultInjector full_ring
    cdef int peer_event_fd
    cdef int expected_pid
    cdef uint32_t generation
    cdef uint32_t found_state  # the peer state that the socket or a bad frame revealed
    cdef uint32_t noted_state
    cdef uint64_t called_at  # 1 + the ring's tail at the last `call_for_room` that woke the peer
    cdef Buffer passed       # descriptors from the peer, oldest first
    cdef int shortage        # the errno that kept the next descriptor in the socket, or 0
    cdef bint has_greeting, wrote, made_room

    cdef bint keep(self, int fd) noexcept nogil
    cdef bint read_greeting(self) noexcept nogil

cdef class ShmCma(CmaOps):
    cdef void* link  # the owning ShmLink; a counted reference would make a cycle
    cdef CmaPeer* peer
    cdef Grant* own
    cdef Grant* theirs

    cdef void read_greeting(self) noexcept nogil
