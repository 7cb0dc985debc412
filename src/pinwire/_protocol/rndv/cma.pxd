from libc.stdint cimport int64_t, uint64_t
from pinwire._memory.array.layout cimport Cursor
from pinwire._protocol.channel cimport Channel

cdef enum:
    MAX_RUNS = 256
    SPLIT_STEP = 256 << 10  # the sender may idle for one such read between its shares
    MIN_SHARE = 64 << 10
    MAX_SHARE = 4 << 20

cdef int64_t locate_source(Channel channel) noexcept nogil
cdef int64_t pull(Channel channel, Cursor* target, Cursor* source, uint64_t size) noexcept nogil
cdef int grant(Channel channel, int method, uint64_t offset, uint64_t size) noexcept nogil
cdef void deal(Channel channel) noexcept nogil
cdef int64_t pull_share(Channel channel) noexcept nogil
cdef void on_share_pushed(Channel channel, int64_t size) noexcept nogil
