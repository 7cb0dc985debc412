from libc.stdint cimport int64_t
from pinwire._api.ops.operation cimport Operation
from pinwire._protocol.match_queue cimport Selector

cdef int set_selector(Operation operation, Selector* selector, object device) except -1
cdef int set_target(Operation operation, object target, bint partial, int64_t deadline) except -1
cdef int use_packed(Operation operation, object target, bint partial, int64_t deadline) except -1
