from libc.stdint cimport uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Channel, Op
from pinwire._transport.mr_set cimport MrTable

cdef enum:
    MAX_READ = 4 << 20
    MAX_SOURCES = 1 << 20

cdef bint pays(Channel channel, Piece* pieces, uint64_t nbytes) noexcept nogil
cdef bint write_source_map(Buffer* header, Piece* pieces, uint64_t nbytes, MrTable* reach) noexcept nogil
cdef void allow_reads(Channel channel, Op* op) noexcept nogil
cdef void end_reads(Channel channel, Op* op, bint may_be_read) noexcept nogil
cdef bint begin(Channel channel) noexcept nogil
cdef void step(Channel channel) noexcept nogil
