from libc.stdint cimport int64_t, uint64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._protocol.match_queue cimport Selector

cdef enum:
    LONG_LIST = 16
    MISSES_TO_PARK = 16

cdef class Waitable:
    cdef Endpoint endpoint   # None if it has none, or none yet
    cdef uint64_t parked_by  # the token of the wait set that will get its next event, or 0
    cdef int misses          # consecutive checks that found it not ready

    cdef bint is_ready(self, Selector* selector, bint certain) except -1
    cdef int watch_with(self, object poller) except -2
    cdef bint may_park(self) noexcept

cdef class Descriptors(Waitable):
    cdef object descriptor_set
    cdef object readable

cdef class WaitSet:
    cdef object watcher
    cdef int epoll
    cdef uint64_t token
    cdef unsigned int generation
    cdef dict parked  # weak references, by descriptor

    cdef list scan(self, list items, Selector* selector, bint to_sleep)
    cdef int poll(self, int ms) except -1

cdef list wait_for(list items, Selector* selector, int64_t deadline)
