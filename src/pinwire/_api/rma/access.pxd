from libc.stdint cimport uint64_t
from pinwire._api.ops.operation cimport Access
from pinwire._api.rma.indices cimport RowIndex
from pinwire._api.rma.arrays cimport Arrays
from pinwire._util.buffer cimport Buffer

cdef class RmaExchange(Access):
    cdef Arrays local  # None if the exchange has no local arrays, as when it only checks the window
    cdef RowIndex rows
    cdef Buffer pieces, header
    cdef uint64_t nbytes

    cdef void let_go(self) noexcept
