from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.wire cimport ControlFrame
from pinwire._protocol.channel cimport Channel

cdef enum:
    MAX_MAPPINGS = 65536
    MAX_PARTS = 1024    # in one turn of the lock
    MAX_ROWS = 1 << 16  # in one part
    MAX_DOWNLOADED = 8 << 20  # in one turn: the driver waits for a copy to memory that is not pinned

cdef bint may_download(Channel channel) noexcept nogil
cdef void begin(Channel channel, bint downloads) noexcept nogil
cdef uint64_t step(Channel channel) noexcept nogil
cdef void on_staged(Channel channel, ControlFrame* control) noexcept nogil
cdef bint on_handle(Channel channel, char* frame, uint32_t size) noexcept nogil
cdef void on_released(Channel channel, ControlFrame* control) noexcept nogil
cdef void stop(Channel channel) noexcept nogil
cdef void end(Channel channel) noexcept nogil
cdef void wait_for_own_reads() noexcept nogil
