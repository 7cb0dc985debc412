from libc.stdint cimport uint32_t

# The fork generation, which goes up by one in each forked child. An object that recorded another
# value was inherited from an ancestor process.
cdef uint32_t generation

cpdef int current_generation() noexcept
cpdef int close_on_fork(int fd) except -1
cpdef void forget(int fd) noexcept nogil
cdef bint try_close_on_fork(int fd) noexcept nogil
cdef void close_tracked(int fd) noexcept nogil
