from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.operation cimport Operation
from pinwire._api.wait cimport Waitable
from pinwire._protocol.match_queue cimport Selector

cdef class Connection(Waitable):
    cdef object unused  # the end of a pair, until its first use
    cdef object __weakref__

    cdef Endpoint use(self)
    cdef Operation sending(
        self, object obj, object tag, bint copy, bint sync, bint replace, bint writable,
        int64_t deadline
    )
    cdef object receive(self, object tag, object mask, object device, object timeout)
    cdef Operation receiving(self, Selector* selector, object device)
    cdef Operation filling(self, object target, Selector* selector, bint partial, int64_t deadline)
