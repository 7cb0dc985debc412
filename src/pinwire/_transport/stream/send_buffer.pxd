from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.link cimport CONTROL, MOST_POURED_RUNS, Lane
from pinwire._transport.stream.framing cimport MOST_POURED, Prefix
from posix.uio cimport iovec

cdef enum:
    MOST_UNSENT = 320 << 10  # four messages of 64 KiB, whatever the kernel takes
    OUT_CAPACITY = <int>MOST_POURED + (512 << 10)
    KEPT_FOR_FATES = 64
    MOST_PARTS = <int>MOST_POURED_RUNS + 1

# The bytes from `head` to `tail` wait for room in the kernel.
cdef struct Outflow:
    int fd
    char* data
    uint32_t head
    uint32_t tail
    int error  # nothing more can be sent

cdef char* reserve(Outflow* flow, uint32_t size, uint32_t limit) noexcept nogil
cdef void commit(Outflow* flow, Prefix prefix) noexcept nogil
cdef void drain(Outflow* flow) noexcept nogil
cdef void pour(Outflow* flow, iovec* runs, uint64_t count) noexcept nogil
cdef void note_failure(Outflow* flow) noexcept nogil


cdef inline uint32_t limit_of(Lane lane) noexcept nogil:
    return OUT_CAPACITY - KEPT_FOR_FATES if lane == CONTROL else MOST_UNSENT


cdef inline uint32_t room_for(uint32_t size) noexcept nogil:
    return size + 3 * sizeof(Prefix)  # with padding, and the head's misalignment


cdef inline uint32_t unsent(Outflow* flow) noexcept nogil:
    return flow.tail - flow.head
