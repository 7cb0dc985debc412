from libc.stdint cimport int64_t, uint32_t
from pinwire._linux.atomics cimport Mutex
from pinwire._transport.dice cimport Dice
from pinwire._transport.fabric.carrier cimport Carrier
from pinwire._transport.fabric.regions cimport Registrar
from pinwire._transport.inflow cimport Inflow
from pinwire._transport.keepalive cimport Pulse
from pinwire._transport.link cimport Link
from pinwire._transport.outflow cimport Outflow
from pinwire._transport.waker cimport Waker

cdef enum:
    # Shorter runs are quicker streamed.
    LEAST_READ_BY_HARDWARE = 2 << 10
    LEAST_READ_BY_SOFTWARE = 32 << 10

cdef class FabricLink(Link):
    cdef Carrier carrier
    cdef Registrar registrar
    cdef Waker waker
    cdef Mutex* mutex  # the domain's
    cdef Inflow* incoming
    cdef Outflow* outgoing
    cdef Pulse pulse
    cdef Dice full_ring
    cdef uint32_t noted_fate
    cdef bint wrote, delegated
    cdef bint wants_room
    cdef int sleepers
    cdef bint slept  # or the progress thread was called: any of the descriptors may be the cause
    cdef int64_t parted_at
    cdef bint half_closed

    cdef void send_rest(self) noexcept nogil
    cdef bint is_awaited(self) noexcept nogil
    cdef bint is_current(self, int64_t epoch) noexcept nogil
