from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.wire cimport Head
from pinwire._protocol.channel cimport Channel, Envelope, Op

cdef enum:
    MOST_READ = 384 << 10  # in one pass: more than a full lane

cdef bint read_messages(Channel channel, Op* goal, bint for_receives) noexcept nogil

cdef bint on_frame(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef bint on_start(Channel channel, Head* head, char* body, uint64_t size) noexcept nogil
cdef const char* fault_in(Channel channel, Head* head) noexcept nogil
cdef bint land(Channel channel, Head* head, char* body) noexcept nogil
cdef Envelope* new_envelope(
    Channel channel, Head* head, uint64_t capacity, Envelope* spare
) noexcept nogil
cdef void on_body(Channel channel, char* body, uint64_t size) noexcept nogil
cdef void on_offer(Channel channel, Envelope* envelope) noexcept nogil
