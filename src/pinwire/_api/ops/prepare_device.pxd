from libc.stdint cimport int64_t
from pinwire._codec.scatter_plan cimport Landing
from pinwire._codec.packed cimport Parcel
from pinwire._devices.engine cimport Event
from pinwire._memory.device.copiers cimport Fleet
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    DEFER = -1  # in place of a deadline: the operation is to wait for its streams, and not the caller

cdef int read_device(object device) except -2
cdef Event follow_streams(list holders, int64_t deadline)
cdef Fleet fleet_of(Channel channel, bint inbound)
cdef bytes records_for(Channel channel, list holders, bint in_rows)
cdef object prepare_send(Channel channel, Op* op, Parcel parcel, int64_t deadline)
cdef Event prepare_target(Channel channel, Parcel parcel, int64_t deadline)
cdef int prepare_downloads(Channel channel, Landing landing) except -1
cdef int provide(Channel channel) except -1
cdef int release(Channel channel, bint last) except -1

cdef list holders_of(Parcel parcel)
cdef bytes stage_on_host(Channel channel, Op* op, Parcel parcel)
cdef bint provide_one(Channel channel) except -1
cdef tuple allocate(bytes table, bytes wanted, int device)
