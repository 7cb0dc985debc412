from pinwire._protocol.wire cimport METHODS, ControlFrame
from pinwire._protocol.channel cimport Channel

cdef enum:
    COPY = <int>METHODS   # one more way: the payload is on this side already
    STEP = 2 << 20     # the most that one turn of the lock copies

cdef void clear(Channel channel, int method, int fallback) noexcept nogil
cdef void fall_back(Channel channel, int reason) noexcept nogil
cdef bint is_copying(Channel channel) noexcept nogil
cdef void copy_step(Channel channel) noexcept nogil
cdef void read_stream(Channel channel, int chunks) noexcept nogil
cdef void on_pushed(Channel channel, ControlFrame* control) noexcept nogil
cdef void conclude(Channel channel, int error) noexcept nogil
