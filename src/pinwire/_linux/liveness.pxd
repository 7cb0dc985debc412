from libc.stdint cimport uint32_t, uint64_t
from pinwire._linux.atomics cimport load
from pinwire._linux.syscalls cimport FUTEX_OWNER_DIED

cdef enum:
    LIFE_SIZE = 4096

cdef struct LivenessPage:
    char mutex[128]
    uint32_t offset  # of the word in `mutex` that the kernel marks
    uint32_t held
    uint64_t nonce   # read back through cross-memory attach, to prove that it reaches this process
    uint64_t home    # where the owner has this page

cdef int own_descriptor
cdef LivenessPage* own

cdef int prepare() except -1
cdef void hold() noexcept nogil
cdef LivenessPage* open_life(int fd) noexcept nogil
cdef void close_life(LivenessPage* life) noexcept nogil


cdef inline bint has_ended(LivenessPage* life) noexcept nogil:
    return load(<uint32_t*>(life.mutex + (life.offset & 124))) & FUTEX_OWNER_DIED != 0
