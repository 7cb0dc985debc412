from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.link cimport CONTROL, MAX_ZCOPY_RUNS, Lane
from pinwire._transport.stream.framing cimport MAX_ZCOPY, Prefix
from pinwire._transport.stream.layer cimport Layer
from posix.uio cimport iovec

cdef enum:
    MAX_UNSENT = 320 << 10  # fits four messages of 64 KiB, even if the kernel takes none
    OUT_CAPACITY = <int>MAX_ZCOPY + (512 << 10)
    KEPT_FOR_FATES = 64
    MAX_PARTS = <int>MAX_ZCOPY_RUNS + 1

# The bytes from `head` to `tail` wait for room in the kernel.
cdef struct SendBuffer:
    int fd
    Layer* layer  # or NULL, if the bytes go to the socket as they are
    char* data
    uint32_t head
    uint32_t tail
    int error  # an errno, once nothing more can be sent

cdef char* reserve(SendBuffer* buffer, uint32_t size, uint32_t limit) noexcept nogil
cdef void commit(SendBuffer* buffer, Prefix prefix) noexcept nogil
cdef void drain(SendBuffer* buffer) noexcept nogil
cdef void send_zcopy(SendBuffer* buffer, iovec* runs, uint64_t count) noexcept nogil


cdef inline uint32_t limit_of(Lane lane) noexcept nogil:
    return OUT_CAPACITY - KEPT_FOR_FATES if lane == CONTROL else MAX_UNSENT


cdef inline uint32_t room_for(uint32_t size) noexcept nogil:
    return size + 3 * sizeof(Prefix)  # allows for the prefix, padding and a misaligned head


cdef inline uint32_t unsent(SendBuffer* buffer) noexcept nogil:
    return buffer.tail - buffer.head
