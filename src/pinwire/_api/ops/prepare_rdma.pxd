from pinwire._codec.packed cimport Packed
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.rma cimport WindowArrays
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op
from pinwire._transport.mr_set cimport MrSet, MrTable

cdef MrSet for_send(Channel channel, Op* op, Packed packed)
cdef MrSet for_source(Channel channel, Piece* pieces, size_t count)
cdef MrSet for_target(Channel channel, Piece* pieces, size_t count)
cdef MrSet for_window(Channel channel, WindowArrays* pools, bint shown)


cdef inline MrTable* table_of(MrSet mrs) noexcept:
    return NULL if mrs is None else &mrs.reach
