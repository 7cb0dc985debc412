from libc.stdint cimport int64_t
from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._codec.packed cimport Packed
from pinwire._devices.engine cimport Event
from pinwire._memory.device.copiers cimport Copier
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef enum:
    # As a deadline, makes the operation wait for its device streams while the caller goes on.
    DEFER = -1
    SHORTAGE_WAIT = 1000000000  # ns that an allocation waits for the peers to close their mappings

cdef int read_device(object device) except -2
cdef Event follow_streams(list holders, int64_t deadline)
cdef Copier copier_of(Channel channel, bint inbound)
cdef bytes records_for(Channel channel, list holders, bint in_rows)
cdef object prepare_send(Channel channel, Op* op, Packed packed, int64_t deadline)
cdef Event prepare_target(Channel channel, Packed packed, int64_t deadline)
cdef int prepare_downloads(Channel channel, ScatterPlan plan) except -1
cdef int allocate_device(Channel channel) except -1
cdef list close_mappings(int64_t deadline)
cdef int release(Channel channel, bint last) except -1

cdef list holders_of(Packed packed)
