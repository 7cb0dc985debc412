from libc.stdint cimport uint64_t
from pinwire._memory.array.layout cimport Copy
from pinwire._protocol.wire cimport Head, Label
from pinwire._protocol.channel cimport Channel, Op
from pinwire._transport.link cimport Verdict

# An eager payload of these sizes is written in whichever way has been faster.
cdef enum:
    LEAST_TIMED = 16 << 10
    MOST_TIMED = 256 << 10  # a longer one would seldom fit the lane

cdef uint64_t cost_of(Channel channel, Op* op) noexcept nogil
cdef void write_messages(Channel channel) noexcept nogil
cdef void stop_streaming(Channel channel) noexcept nogil
cdef void end_send(Channel channel, Op* op, int error) noexcept nogil
cdef void decide(Channel channel, Op* op, Verdict verdict, int error) noexcept nogil
cdef void end_sends(Channel channel, int error) noexcept nogil

cdef bint write_first(Channel channel, Op* op) noexcept nogil
cdef bint write_whole(Channel channel, Op* op) noexcept nogil
cdef bint write_rest(Channel channel, Op* op) noexcept nogil
cdef bint write_fragments(Channel channel, Op* op, Copy how) noexcept nogil
cdef bint is_timed(Channel channel, Op* op) noexcept nogil
cdef void fill_label(Label* label, Op* op, int kind, int flags) noexcept nogil
cdef void fill_body(Op* op, char* body, uint64_t size, Copy how) noexcept nogil
cdef uint64_t body_size(Op* op) noexcept nogil
cdef bint take_slot(Channel channel, Op* op) noexcept nogil
cdef void free_slot(Channel channel, Op* op) noexcept nogil
cdef void describe_source(Channel channel, Op* op, Head* head) noexcept nogil
