from libc.stdint cimport uint32_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._transport.shm.cma cimport Peer
from pinwire._util.fault cimport FaultInjector
from pinwire._transport.link cimport LANES, Link
from pinwire._transport.shm.ring cimport Ring
from pinwire._transport.shm.segment cimport Side

# The low bits of `Side.alert`. The rest counts wake-ups, so that a ticket is never good twice.
cdef enum:
    SLEEPING = 1
    WATCHING = 2
    WAITING = 3

cdef enum:
    PASSING = 1  # the byte that a passed descriptor comes with
    MAX_PASSED = 8192

cdef class ShmLink(Link):
    cdef Side* sides
    cdef Side* own
    cdef Side* theirs
    cdef Ring outgoing[<int>LANES]
    cdef Ring incoming[<int>LANES]
    cdef Peer peer
    cdef FaultInjector full_ring
    cdef int peer_event_fd
    cdef uint32_t generation
    cdef uint32_t found_state  # what the socket or a bad frame showed
    cdef uint32_t noted_state
    cdef uint64_t called_at   # 1 + the tail at which we last called for room
    cdef Buffer passed        # descriptors from the peer, oldest first
    cdef int shortage         # why the next one had to stay in the socket
    cdef bint met, wrote, made_room

    cdef bint keep(self, int fd) noexcept nogil
    cdef bint meet(self) noexcept nogil
