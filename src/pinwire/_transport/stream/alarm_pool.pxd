cdef int join() except -1
cdef void leave() noexcept nogil
cdef int borrow() noexcept nogil
cdef void give_back(int alarm) noexcept nogil
