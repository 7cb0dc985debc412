from libc.stdint cimport int64_t
from pinwire._api.ops.operation cimport Operation

cdef int set_message(Operation operation, object obj, object tag, bint sync, str name) except -1
cdef void use_packed(Operation operation) noexcept
cdef int share(Operation operation, bint copy, int64_t deadline) except -1
cdef int snapshot(Operation operation, int64_t deadline) except -1
