from libc.stdint cimport int64_t, uint64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.operation cimport Claim, Operation
from pinwire._protocol.match_queue cimport Selector, Tag

cdef class Message:
    cdef Endpoint endpoint
    cdef object connection  # kept open for as long as the message can be received
    cdef Claim claim
    cdef Tag raw_tag
    cdef readonly uint64_t nbytes
    """The size of the data. A structure adds its encoded plain values."""

    cdef int check(self) except -1
    cdef Operation receiving(self, object device)
    cdef Operation filling(self, object target, bint partial, int64_t deadline)

cdef Message probe(Endpoint endpoint, object connection, Selector* selector, bint claim)
