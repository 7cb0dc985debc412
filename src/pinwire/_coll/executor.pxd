from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._coll.call cimport Call
from pinwire._coll.collective cimport Collective
from pinwire._coll.communicator cimport Communicator
from pinwire._linux.atomics cimport Mutex
from pinwire._linux.syscalls cimport pthread_t

cdef enum:
    LINGER = 50000  # ns for which the thread looks for another call before it sleeps

cdef class Executor:
    cdef Communicator comm
    cdef object options, name, connect
    cdef int64_t timeout
    cdef Collective blocking   # reused by every blocking call
    cdef unsigned long caller  # the thread that is inside a call, or 0
    cdef readonly uint64_t calls
    cdef uint64_t calls_at_tick
    cdef int idle_ticks
    cdef object posted, reaping
    cdef uint64_t unreaped     # the length of `posted`
    cdef int done_fd

    # The queue of posted calls, and the thread that runs them.
    cdef Mutex guard
    cdef Call* first
    cdef Call* last
    cdef uint32_t unfinished
    cdef uint32_t bell  # a futex word, odd while the thread sleeps
    cdef bint has_thread, stops
    cdef pthread_t thread

    cdef int run(
        self, int kind, object first, object second, object op, object root, object timeout
    ) except -1
    cdef object result(self)

    cdef int enter(self) except -1
    cdef int prepare(
        self, Collective collective, int kind, object first, object second, object op, object root
    ) except -1
    cdef int enqueue(self, Collective collective) except -1
    cdef int finish_oldest(self, list owners) except -1
    cdef int drain(self, int64_t timeout) except -1
    cdef int fail(self, Collective collective, object error, bint is_refused) except -1
    cdef void serve(self) noexcept nogil

cdef object DEFAULT
