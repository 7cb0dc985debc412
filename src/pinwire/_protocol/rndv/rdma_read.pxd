from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport Method
from pinwire._protocol.wire cimport RemoteRun
from pinwire._transport.mr_set cimport MrTable
from pinwire._util.buffer cimport Buffer

cdef enum:
    MAX_READ = 4 << 20
    MIN_READ_WITH_REGISTRATION = 128 << 10  # a shorter run is quicker to copy than to register
    MAX_SOURCES = 1 << 20

cdef struct ReadState:
    int64_t epoch
    RemoteRun* source  # the next run to post a read for
    uint64_t within    # bytes of it that have been posted
    uint64_t posted

cdef bint pays(Channel channel, Piece* pieces, uint64_t nbytes) noexcept nogil
cdef bint write_source_map(
    Buffer* header, Piece* pieces, uint64_t nbytes, MrTable* mr_table
) noexcept nogil

cdef class RdmaRead(Method):
    pass
