from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint, Held
from pinwire._api.ops.status cimport Status
from pinwire._codec.in_flight cimport InFlight
from pinwire._util.buffer cimport Buffer
from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._codec.packed cimport Packed
from pinwire._protocol.op cimport Envelope, Op
from pinwire._transport.mr_set cimport MrSet

cdef enum:
    MAX_SPARE = 256
    TIMEOUT = 1000000000  # ns that a receive waits for a send whose source it would overwrite

cdef class Claim:
    cdef Envelope* envelope  # NULL once it has been received or discarded
    cdef bint busy

# The extra state of an operation that reads or writes a window.
cdef class Access:
    cdef Operation request  # for a read: the request, which is posted after the receive
    cdef object fence       # for a write: called after the write has been withdrawn

    cdef void let_go(self) noexcept

cdef class Operation(Held):
    cdef Op op
    cdef Endpoint endpoint
    cdef Packed packed
    cdef ScatterPlan plan
    cdef object target
    cdef Claim claim
    cdef Access access
    cdef list kept
    cdef MrSet mrs
    cdef InFlight entry
    cdef Buffer storages
    cdef bint is_send, has_target
    cdef bint spoiled  # the message caused an error, and must not return to the queue
    cdef bint faulted  # the message arrived on the host, but could not be given to the caller

    cdef int watch_storages(self, list holders, object bare) except -1
    cdef void post(self, bint attended) noexcept
    cdef object run(self, int64_t deadline, object timeout)
    cdef bint withdraw(self) except -1
    cdef int abandon(self) except -1
    cdef object result(self)
    cdef Status status(self, object value)
    cdef void clear(self) noexcept
    cdef void recycle(self) noexcept

    cdef bint wait_briefly(self) except -1
    cdef int64_t grace(self) noexcept
    cdef int copy_rest(self) except -1
    cdef int fill_staged(self) except -1
    cdef int fill_from_host(self) except -1
    cdef void let_go(self) noexcept
    cdef str circumstances(self)
    cdef object failure(self)
    cdef object timed_out(self, object timeout)

cdef Operation new_operation(Endpoint endpoint, int space)
