from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._protocol.state cimport Spin
from pinwire._protocol.tags cimport Selector

cdef class Waitable:
    cdef Endpoint endpoint  # None if it has none, or none yet

    cdef bint is_ready(self, Selector* selector, bint certain) except -1

cdef list wait_for(list items, Selector* selector, int64_t deadline)

cdef list scan(list items, Selector* selector, bint certain)
cdef list spin_for(list items, Selector* selector, int64_t deadline)
