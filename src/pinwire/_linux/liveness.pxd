from libc.stdint cimport uint32_t, uint64_t
from pinwire._linux.atomics cimport load
from pinwire._linux.syscalls cimport FUTEX_OWNER_DIED

cdef enum:
    LIVENESS_PAGE_SIZE = 4096

cdef struct LivenessPage:
    char mutex[128]
    uint32_t offset  # where in `mutex` the kernel sets FUTEX_OWNER_DIED
    uint32_t held
    uint64_t nonce   # a peer reads this by CMA, to check that CMA reaches the right process
    uint64_t owner_address    # the address of this page in its owner

cdef int own_descriptor
cdef LivenessPage* own

cdef int prepare() except -1
cdef void hold() noexcept nogil
cdef LivenessPage* map_page(int fd) noexcept nogil
cdef void unmap_page(LivenessPage* life) noexcept nogil


cdef inline bint has_ended(LivenessPage* life) noexcept nogil:
    return load(<uint32_t*>(life.mutex + (life.offset & 124))) & FUTEX_OWNER_DIED != 0
