from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.wire cimport WAYS, Note
from pinwire._protocol.channel cimport Channel

cdef enum:
    COPY = <int>WAYS   # one more way: the payload is on this side already
    STEP = 2 << 20     # the most that one turn of the lock copies

cdef void clear(Channel channel, int way, int fallback) noexcept nogil
cdef void fall_back(Channel channel, int reason) noexcept nogil
cdef bint is_copying(Channel channel) noexcept nogil
cdef void copy_step(Channel channel) noexcept nogil
cdef void read_stream(Channel channel, int chunks) noexcept nogil
cdef void on_pushed(Channel channel, Note* note) noexcept nogil
cdef void conclude(Channel channel, int error) noexcept nogil

cdef bint is_void(Channel channel) noexcept nogil
cdef void on_cma_error(Channel channel, int64_t code) noexcept nogil
cdef void advance(Channel channel, uint64_t size) noexcept nogil
cdef bint check_devices(Channel channel) noexcept nogil
