from pinwire._protocol.state cimport Channel

cdef int epoll
cdef int kicks

cdef int reset() except -1
cdef int enrol(Channel channel) except -1
cdef void strike(Channel channel) noexcept nogil
cdef void kick(Channel channel) noexcept nogil
cdef bint is_needy(Channel channel, bint check_peers) noexcept nogil
cdef bint is_empty() noexcept nogil
cdef void* borrow(int descriptor) noexcept nogil
cdef void* borrow_needy(int* descriptor, bint check_peers) noexcept nogil
cdef void put_down() noexcept nogil
