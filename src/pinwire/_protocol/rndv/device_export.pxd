from libc.stdint cimport uint64_t
from pinwire._linux.atomics cimport Mutex
from pinwire._protocol.wire cimport ControlFrame
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef enum:
    MAX_EXPORTS = 131072
    AUDIT_ON_TICK = 1024
    AUDIT_ON_OPEN = 1024  # the most checks due after new mappings, which hint at freed memory

cdef struct Export:
    uint64_t base
    uint64_t generation
    uint64_t device  # so wide that the struct has no padding, and can be compared whole

cdef void on_opened(Channel channel, ControlFrame* control) noexcept nogil
cdef void audit(Channel channel) noexcept nogil
cdef void on_want(Channel channel, ControlFrame* control) noexcept nogil
cdef void write_handles(Channel channel) noexcept nogil
cdef bint stage(Channel channel, Op* op, uint64_t size) noexcept nogil

# A sender in this same process is read in place, so no mapping keeps its memory alive after it
# withdraws. Instead the reader holds this mutex, and a send waits for it before finishing.
cdef Mutex own_reads

cdef void wait_for_own_reads() noexcept nogil
