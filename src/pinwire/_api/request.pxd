from libc.stdint cimport int64_t, uint32_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.operation cimport Operation
from pinwire._api.ops.status cimport Status
from pinwire._api.wait cimport Waitable

cdef class Request(Waitable):
    cdef Operation operation
    cdef bint has_result, filled
    cdef unsigned long result_maker  # the thread that is making the result, or 0
    cdef uint32_t contended          # a futex word, set while other threads wait for that one
    cdef object value, error
    cdef Status outcome
    cdef object __weakref__

    cdef bint finished(self) except -1
    cdef bint finish_by(self, int64_t deadline) except -1
    cdef int make_result(self) except -1
    cdef object wait_until(self, int64_t deadline, object timeout)

cdef Request start(Operation operation)
cdef Request start_detached(Operation operation)
cdef Request finished_with(Endpoint endpoint, Status status, bint filled)
