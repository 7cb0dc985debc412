from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    LONGEST_SLEEP = 100000000  # ns: a signal that lands just before a sleep does not end it

cdef bint wait(Channel channel, Op* op, int64_t deadline) except -1
cdef void start_attending(Channel channel) noexcept nogil
cdef void stop_attending(Channel channel) noexcept nogil
cdef bint spin_for_news(Channel channel, Op* op, int64_t end) noexcept nogil

cdef void spin_with_gil(Channel channel, Op* op) noexcept
cdef bint attend(Channel channel, Op* op, int64_t deadline) noexcept nogil
cdef bint idle(Channel channel, Op* op, int64_t deadline) noexcept nogil
cdef bint reached(Channel channel, Op* op) noexcept nogil
cdef bint stirred(Channel channel, Op* op) noexcept nogil
