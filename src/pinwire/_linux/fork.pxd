from libc.stdint cimport uint32_t

# Counts the forks above this process. What was made under another count belongs to an ancestor.
cdef uint32_t generation

cpdef int current_generation() noexcept
cpdef int keep_from_children(int fd) except -1
cpdef void forget(int fd) noexcept nogil
cdef bint try_to_keep(int fd) noexcept nogil
cdef void close_kept(int fd) noexcept nogil

cdef void before_fork() noexcept nogil
cdef void in_parent() noexcept nogil
cdef void in_child() noexcept nogil
