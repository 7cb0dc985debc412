from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef enum:
    MAX_SLEEP = 100000000  # ns; bounded, since a signal just before a sleep does not end it

cdef bint wait(Channel channel, Op* op, int64_t deadline) except -1
cdef bint drive(Channel channel, Op* op, int64_t deadline) noexcept nogil
cdef void begin_driving(Channel channel) noexcept nogil
cdef void end_driving(Channel channel) noexcept nogil
cdef void add_waiter(Channel channel) noexcept nogil
cdef void remove_waiter(Channel channel) noexcept nogil
cdef void count_out(Channel channel) noexcept nogil
cdef bint spin_poll(Channel channel, Op* op, int64_t end) noexcept nogil

cdef bint idle(Channel channel, Op* op, int64_t deadline) noexcept nogil
