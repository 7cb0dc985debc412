from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._devices.engine cimport Event
from pinwire._util.buffer cimport Buffer
from pinwire._protocol.rma cimport Exposed, WindowArrays
from pinwire._transport.mr_set cimport MrSet

cdef class Arrays:
    cdef WindowArrays pools
    cdef Buffer memory, spans
    cdef MrSet remote_mrs, target  # declared before `holders`, so that they are released first
    cdef list holders
    cdef bytes records
    cdef Event events
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef readonly int axis
    cdef readonly bint is_list

    cdef int add(self, object value, object axis, str name, bint as_target) except -1
    cdef void keep(self, MrSet remote_mrs, MrSet target) noexcept
    cdef int prepare(self, Endpoint endpoint, bint sends, bint receives, int64_t deadline) except -1

cdef class Exposure:
    cdef Exposed exposed
    cdef Endpoint endpoint
    cdef readonly Arrays arrays
    cdef unsigned int slot, closers
    cdef object __weakref__

cdef Arrays read_arrays(object value, object axis, str name, bint as_target)
