from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel, Spin

cdef enum:
    MEASURED_LIMIT = 300000  # ns: several wake-ups, and a typical large transfer
    MIN_SPIN = 4000          # ns; also as long as a spin keeps the GIL
    MIN_MISSES = 8
    MAX_MISSES = 1024

cdef void set_limit(Spin* spin, int64_t limit) noexcept nogil
cdef int64_t budget(Spin* spin) noexcept nogil
cdef void paid(Spin* spin) noexcept nogil
cdef void wasted(Spin* spin) noexcept nogil
cdef bint give_way() noexcept nogil


cdef inline bint pays_with_gil(Channel channel) noexcept nogil:
    # A delegated remote link wakes the progress thread for every packet, until a caller attends.
    if not channel.spin.limit or (channel.remote and channel.async_armed):
        return False
    return not channel.link.shares_core()
