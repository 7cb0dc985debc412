from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.channel cimport Channel

# Which channels `borrow_due` returns. Each value includes those before it.
cdef enum:
    KICKED
    POLLED
    TICKING

cdef int epoll
cdef int kicks
cdef uint64_t poll_at  # when some channel's events are to be polled, or 0

cdef int reset() except -1
cdef int register(Channel channel) except -1
cdef int add_event_fd(Channel channel) noexcept nogil
cdef void unregister(Channel channel) noexcept nogil
cdef void kick(Channel channel) noexcept nogil
cdef void kick_after(Channel channel, int64_t ns) noexcept nogil
cdef bint take_poll(int64_t time) noexcept nogil
cdef bint is_empty() noexcept nogil
cdef void* borrow(int descriptor) noexcept nogil
cdef void* borrow_due(int* descriptor, int which) noexcept nogil
cdef void end_borrow() noexcept nogil
