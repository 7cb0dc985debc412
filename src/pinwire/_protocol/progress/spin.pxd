from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel, Spin

cdef enum:
    MEASURED_LIMIT = 300000  # ns: enough for several wake-ups, or a typical large transfer
    MIN_SPIN = 4000          # ns; also the longest that a spin holds the GIL
    MIN_MISSES = 8
    MAX_MISSES = 1024

cdef void set_limit(Spin* spin, int64_t limit) noexcept nogil
cdef int64_t budget(Spin* spin) noexcept nogil
cdef void paid(Spin* spin) noexcept nogil
cdef void wasted(Spin* spin) noexcept nogil
cdef bint give_way() noexcept nogil


cdef inline bint pays_with_gil(Channel channel) noexcept nogil:
    # While the progress thread is armed on a remote link, every packet wakes it. So spinning does
    # not pay until a caller drives the channel, which disarms it.
    if not channel.spin.limit or (channel.remote and channel.async_armed):
        return False
    return not channel.link.shares_core()
