from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.operation cimport Operation
from pinwire._api.request cimport Request
from pinwire._codec.template cimport Template
from pinwire._protocol.fast_path cimport Whole
from pinwire._protocol.match_queue cimport Selector

cdef enum:
    MAX_BATCH = 16  # few enough that the peer can begin while the rest are written
    MIN_SPINNING_BATCH = 16

cdef class Transfer:
    cdef object connection  # held so that it is not closed for having been dropped
    cdef Endpoint endpoint
    cdef Template template
    cdef Selector selector  # a send uses only its tag
    cdef bint is_send
    cdef bint is_busy       # a call of run, start or start_all is using it
    cdef bint is_small      # `whole` describes it, so the fast path may move it
    cdef Whole whole
    cdef object posted      # a weak reference to the general path's latest request, or None
    cdef list unreaped      # holds that request's operation until the endpoint has reaped it
    cdef Request finished   # the fast path's latest request, which is reused as it cannot change
    cdef object __weakref__

    cdef int claim(self) except -1
    cdef bint has_ended(self) except -1
    cdef bint may_batch(self) noexcept
    cdef Request try_fast_path(self, bint may_spin)
    cdef Request conclude(self, int path)
    cdef Request begin(self)
    cdef Operation new_operation(self, int64_t deadline)

cdef Transfer for_send(object connection, Endpoint endpoint, object obj, object tag)
cdef Transfer for_receive(object connection, Endpoint endpoint, object target, Selector* selector)
