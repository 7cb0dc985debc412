from libc.stdint cimport int64_t, uint32_t
from pinwire._protocol.channel cimport Channel, Spin

# One channel of a worker.
cdef struct Member:
    void* channel
    bint is_driven  # the worker counts among its waiters

cdef class Worker:
    cdef tuple channels  # keeps the members alive
    cdef Member* members
    cdef int count
    cdef object poller, alarm
    cdef int epoll, alarm_fd
    cdef uint32_t generation, signalled, sleeping
    cdef bint is_waiting
    cdef Spin spin

    cdef void signal(self) noexcept nogil
    cdef bint wait(self, int64_t deadline) except -1

    cdef void drive(self, int64_t deadline) noexcept nogil
    cdef int64_t progress_all(self, int64_t deadline) noexcept nogil
    cdef bint has_event(self) noexcept nogil
    cdef bint spin_for_event(self, int64_t deadline) noexcept nogil
    cdef void sleep(self, int64_t deadline) noexcept nogil
