from libc.stdint cimport uint64_t
from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._coll.call cimport Call, Part
from pinwire._coll.communicator cimport Communicator
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.op cimport Envelope

# One message of a call. The steps in which it moves take turns with `piece`.
cdef struct ObjectMessage:
    void* owner  # a Packed to send or a ScatterPlan to receive by, or NULL if there is no message
    uint64_t sizes[2]  # of its header and of its payload
    Envelope* envelope
    Piece piece

cdef class Objects:
    cdef int count       # of sends, and of receives
    cdef ObjectMessage* entries  # the sends, and then the receives
    cdef Part* parts
    cdef list packed, plans, kept
    cdef bint may_pickle, uses_gdrcopy
    cdef uint64_t max_bytes

    cdef int send(self, int position, object value) except -1
    cdef int expect(self, int position) except -1
    cdef object take(self, int position)

cdef int move(Communicator comm, Call* call) noexcept nogil
