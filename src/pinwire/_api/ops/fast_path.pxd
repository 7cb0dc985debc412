from libc.stdint cimport int64_t
from pinwire._api.endpoint cimport Endpoint
from pinwire._api.ops.status cimport Status
from pinwire._codec.header cimport ArrayHeader
from pinwire._protocol.fast_path cimport Whole
from pinwire._protocol.match_queue cimport Selector

cdef enum:
    MAX_DIMENSIONS = 8
    MAX_TEXT = 40  # holds the text of any dtype that PyTorch shares with ml_dtypes

cdef struct SmallHeader:
    ArrayHeader array_header
    int64_t shape[<int>MAX_DIMENSIONS]
    char dtype[<int>MAX_TEXT + 8]  # room for the item size and the text, which follow the shape

cdef int send(Endpoint endpoint, object obj, object tag, Whole* message) except -2
cdef Status fill(Endpoint endpoint, object target, Selector* selector, bint may_spin)
cdef object receive(Endpoint endpoint, Selector* selector, bint may_spin)
cdef int path_for(Endpoint endpoint, Whole* message) noexcept
cdef int fill_whole(Endpoint endpoint, Whole* target, Selector* selector, bint may_spin) except -2
