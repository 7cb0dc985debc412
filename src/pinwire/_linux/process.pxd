cdef bint proc_is_ours() noexcept nogil
cdef bint is_halted(int pid) noexcept nogil
