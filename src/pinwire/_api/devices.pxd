from libc.stdint cimport int64_t
from pinwire._codec.parcel cimport Parcel
from pinwire._memory.ferries cimport Fleet
from pinwire._protocol.state cimport Channel, Op

cdef int read_device(object device) except -2
cdef int follow_streams(list holders, int64_t deadline) except -1
cdef Fleet fleet_of(Channel channel, bint inbound)
cdef bytes records_for(Channel channel, list holders, bint in_rows)
cdef object prepare_send(Channel channel, Op* op, Parcel parcel, int64_t deadline)
cdef int prepare_target(Channel channel, Parcel parcel, int64_t deadline) except -1
cdef int provide(Channel channel) except -1
cdef int release(Channel channel, bint last) except -1

cdef list holders_of(Parcel parcel)
cdef bytes stage_on_host(Op* op, Parcel parcel)
cdef bint provide_one(Channel channel) except -1
