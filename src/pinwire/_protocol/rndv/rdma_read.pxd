from libc.stdint cimport int64_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.wire cimport Source
from pinwire._protocol.channel cimport Channel, Op
from pinwire._transport.mr_set cimport Reach

cdef enum:
    LONGEST_READ = 4 << 20
    MOST_SOURCES = 1 << 20

cdef bint pays(Channel channel, Piece* pieces, uint64_t nbytes) noexcept nogil
cdef bint write_chart(Buffer* meta, Piece* pieces, uint64_t nbytes, Reach* reach) noexcept nogil
cdef void show(Channel channel, Op* op) noexcept nogil
cdef void hide(Channel channel, Op* op, bint may_be_read) noexcept nogil
cdef bint begin(Channel channel) noexcept nogil
cdef void step(Channel channel) noexcept nogil

cdef bint is_sound(Source* sources, uint64_t count, uint64_t nbytes) noexcept nogil
cdef int post(Channel channel) noexcept nogil
