cdef bint proc_is_ours() noexcept nogil
cdef bint is_halted(int pid) noexcept nogil
cdef char thread_state(int pid, const char* thread) noexcept nogil
