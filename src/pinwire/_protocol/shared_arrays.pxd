from libc.stdint cimport uint32_t
from pinwire._memory.host.arenas cimport Arena
from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Channel, Op

cdef bint write_loans(Channel channel, Op* op) noexcept nogil
cdef void write_freed(Channel channel) noexcept nogil
cdef bint on_frame(Channel channel, int kind, char* frame, uint32_t size) noexcept nogil
cdef void end(Channel channel) noexcept nogil

cdef bint write_loan(Channel channel, Op* op, Piece* piece) noexcept nogil
cdef bint write_arena(Channel channel, Arena* arena) noexcept nogil
cdef int on_arena(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef int on_loan(Channel channel, char* frame, uint32_t size) noexcept nogil
