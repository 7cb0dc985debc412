from libc.stdint cimport uint32_t

from pinwire._devices.engine cimport Event, Outcome

cdef enum:
    GRACE = 1000000  # ns

ctypedef Outcome (*Synchronize)(void* context) noexcept nogil

# The event and the thread share this, and whichever lets go of it last frees it.
cdef struct Wait:
    Synchronize synchronize
    Outcome outcome
    uint32_t has_ended
    uint32_t is_abandoned  # one of the two has let go

cdef class DeviceWait(Event):
    cdef Wait* wait

    cdef Outcome query(self, bint* complete) noexcept nogil

cdef Event start(object backend, Synchronize synchronize, void* context)
