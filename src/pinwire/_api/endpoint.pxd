from pinwire._protocol.state cimport Channel, Tally

cdef class Endpoint(Channel):
    cdef readonly str name, transport
    cdef readonly bint may_pickle
    cdef unsigned long long max_message_bytes
    cdef readonly list hooks
    cdef public object service
    cdef dict exposures  # by slot: what keeps each open window's arrays alive, or None
    cdef list free_windows
    cdef bint shutting, released
    cdef int logged_paths
    cdef object __weakref__

    cdef int check(self) except -1
    cdef int reap(self) except -1
    cdef int provide(self) except -1
    cdef int report(self, int path) except -1
    cdef object failure(self, int error)

cdef class Held:
    cdef public object callback

    cdef int retire(self) except -1

cdef dict totals(Tally* tallies)


cdef inline bint has_logged(Endpoint endpoint, int path) noexcept:
    return endpoint.logged_paths & 1 << path and not endpoint.unreported
