from libc.stdint cimport uint64_t
from pinwire._memory.array.layout cimport Copy
from pinwire._protocol.wire cimport ControlFrame
from pinwire._protocol.channel cimport Channel, Op

cdef void on_answer(Channel channel, ControlFrame* control) noexcept nogil
cdef bint write_stream(Channel channel, int chunks) noexcept nogil
cdef bint write_data(Channel channel, Op* op, char* frame, uint64_t size, Copy how) noexcept nogil
