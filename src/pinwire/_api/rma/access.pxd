from libc.stdint cimport int64_t, uint64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.operation cimport Access, Operation
from pinwire._api.rma.indices cimport Rows
from pinwire._api.rma.arrays cimport Arrays
from pinwire._util.buffer cimport Buffer
from pinwire._protocol.channel cimport Envelope, Op

cdef class Exchange(Access):
    cdef Arrays local  # None if it only asks whether the window is open
    cdef Rows rows
    cdef Buffer pieces, meta
    cdef uint64_t nbytes

    cdef void let_go(self) noexcept

cdef Operation prepare(
    Endpoint endpoint, object terms, object local, object rows, object local_rows, object fence,
    int64_t deadline
)
cdef int check_match(Arrays local, object terms) except -1
cdef Operation reading(Endpoint endpoint, object terms, Rows rows, Exchange exchange)
cdef Operation asking(Endpoint endpoint, object terms, int verb, Rows rows, Exchange exchange)
cdef int place(Op* op, Envelope* envelope, uint64_t most_kept) noexcept nogil
