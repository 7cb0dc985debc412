from pinwire._codec.packed cimport Parcel
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.rma cimport Pools
from pinwire._protocol.channel cimport Channel, Op
from pinwire._transport.mr_set cimport Holding, Reach

cdef Holding for_send(Channel channel, Op* op, Parcel parcel)
cdef Holding for_source(Channel channel, Piece* pieces, size_t count)
cdef Holding for_target(Channel channel, Piece* pieces, size_t count)
cdef Holding for_window(Channel channel, Pools* pools, bint shown)

cdef bint is_large(Channel channel, Piece* pieces, size_t count) noexcept


cdef inline Reach* reach_of(Holding holding) noexcept:
    return NULL if holding is None else &holding.reach
