from libc.stdint cimport uint32_t, uint64_t
from pinwire._protocol.wire cimport ControlFrame
from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    MAX_EXPORTS = 131072
    AUDIT_ON_TICK = 1024
    AUDIT_ON_OPEN = 1024  # a new mapping suggests that older allocations have been freed

cdef struct Export:
    uint64_t base
    uint64_t generation
    uint32_t device

cdef void on_opened(Channel channel, ControlFrame* control) noexcept nogil
cdef void audit(Channel channel) noexcept nogil
cdef void write_handle(Channel channel) noexcept nogil
cdef bint stage(Channel channel, Op* op, uint64_t size) noexcept nogil
