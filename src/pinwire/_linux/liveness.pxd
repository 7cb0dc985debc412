from libc.stdint cimport uint32_t, uint64_t
from pinwire._linux.atomics cimport load
from pinwire._linux.syscalls cimport FUTEX_OWNER_DIED

cdef enum:
    LIVENESS_PAGE_SIZE = 4096

cdef struct LivenessPage:
    char mutex[128]
    uint32_t offset  # where in `mutex` the kernel sets FUTEX_OWNER_DIED
    uint32_t held
    uint64_t nonce     # a peer checks that CMA reaches the right process, by comparing this
    uint64_t nonce_at  # with what it reads at this address

cdef int own_descriptor
cdef LivenessPage* own

cdef int prepare() except -1
cdef int set_nonce(LivenessPage* life, uint64_t* private_copy) except -1
cdef void hold(LivenessPage* life) noexcept nogil
cdef LivenessPage* map_page(int fd) noexcept nogil
cdef void unmap_page(LivenessPage* life) noexcept nogil


cdef inline bint has_ended(LivenessPage* life) noexcept nogil:
    return load(<uint32_t*>(life.mutex + (life.offset & 124))) & FUTEX_OWNER_DIED != 0
