cimport cython
from pinwire._protocol.state cimport Channel, Tally

@cython.final
cdef class Endpoint(Channel):
    cdef readonly str name, transport
    cdef readonly bint may_pickle
    cdef unsigned long long max_message_bytes
    cdef readonly list hooks
    cdef public object service
    cdef bint shutting, released
    cdef int logged_paths
    cdef object __weakref__

    cdef int check(self) except -1
    cdef int reap(self) except -1
    cdef int report(self, int path) except -1
    cdef object failure(self, int error)

    cdef inline bint has_logged(self, int path) noexcept:
        return self.logged_paths & 1 << path and not self.unreported

cdef class Held:
    cdef public object callback

    cdef int retire(self) except -1

cdef dict totals(Tally* tallies)
