from libc.stdint cimport int64_t, uint32_t
from pinwire._linux.atomics cimport Mutex

cdef enum:
    NAP_WITHOUT_ALARM = 1000000  # ns

cdef class Waker:
    cdef int descriptor
    cdef int event_fd, alarm
    cdef bint borrows_alarm  # `alarm` is from the pool, and is -1 unless there is a leader
    cdef uint32_t generation
    cdef uint32_t count      # counts wake-ups; it is both the ticket and the futex word
    cdef uint32_t leader     # 1 while a sleeper is in the kernel's poll
    cdef uint32_t followers  # sleepers on the futex, and threads that are about to lead or follow
    cdef uint32_t watched
    cdef bint async_armed
    cdef bint wants_room     # the protocol has more to write
    cdef bint owes_bytes     # the link itself has unsent bytes
    cdef bint blind_to_room  # the leader polls for input alone
    cdef Mutex guard         # protects `armed`, because `watch` holds no other lock
    cdef int epoll, armed

    cdef int use_alarm_pool(self) except -1
    cdef void register(self, int epoll) noexcept nogil
    cdef void rearm(self) noexcept nogil
    cdef int events(self) noexcept nogil
    cdef bint sleep(self, uint32_t ticket, int64_t ns) noexcept nogil
    cdef void watch(self) noexcept nogil
    cdef void wake(self) noexcept nogil
    cdef void release(self) noexcept
