from libc.stdint cimport uint64_t
from pinwire._memory.array.layout cimport Copy
from pinwire._protocol.wire cimport Note
from pinwire._protocol.channel cimport Channel, Op

cdef void on_answer(Channel channel, Note* note) noexcept nogil
cdef bint write_stream(Channel channel, int chunks) noexcept nogil
cdef bint write_data(Channel channel, Op* op, char* frame, uint64_t size, Copy how) noexcept nogil

cdef void on_clear(Channel channel, Op* op, Note* note) noexcept nogil
cdef bint is_streamed(Channel channel, Op* op) noexcept nogil
cdef bint suits(int way, Op* op) noexcept nogil
cdef bint has_device_failed(Channel channel, Op* op) noexcept nogil
cdef void stage(Channel channel, Op* op, Note* note) noexcept nogil
cdef void push(Channel channel, Op* op, Note* note) noexcept nogil
