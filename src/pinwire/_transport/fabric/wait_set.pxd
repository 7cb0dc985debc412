from libc.stdint cimport int64_t, uint32_t
from pinwire._transport.fabric.domain cimport FabricDomain, Port

cdef extern from "pinwire/_transport/fabric/wait_set.h" nogil:
    enum:
        EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLLIN, EPOLLOUT, EPOLLRDHUP
    const uint32_t EPOLLET

    int epoll_set "pw_epoll_set"(int epoll, int change, int fd, uint32_t events, int name)
    int new_timer "pw_new_timer"()
    void set_timer "pw_set_timer"(int timer, int64_t ns)

cdef class FabricWaitSet:
    cdef int descriptor, socket
    cdef int timer  # or -1 until it is needed
    cdef int writable  # the link's eventfd, which always has room
    cdef int64_t due  # when the set rings, or 0
    cdef bint is_timed, rings_now
    cdef bint keeps_timer
    cdef bint wants_room
    cdef bint by_edge  # use EPOLLET, because the provider never clears its descriptors

    cdef int adopt(self, int event_fd) except -1
    cdef void register(self, int epoll) noexcept nogil
    cdef void add(self, Port* port) noexcept nogil
    cdef void remove(self, Port* port) noexcept nogil
    cdef void await_room(self, bint wanted) noexcept nogil
    cdef void ring_in(self, int64_t ns) noexcept nogil
    cdef bint open_timer(self) noexcept nogil
    cdef void forget_edges(self) noexcept nogil
    cdef void silence(self) noexcept nogil
    cdef void release(self) noexcept
