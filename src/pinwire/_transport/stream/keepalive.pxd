from libc.stdint cimport int64_t, uint32_t

cdef struct Keepalive:
    int64_t timeout_ns  # the timeout, in ns
    int64_t heard_at
    int64_t asked_at  # when something was first seen to be unanswered, or 0
    int64_t looked_at
    int64_t due_at  # when the next check is due
    uint32_t received

cdef int start(Keepalive* silence, object sock, double peer_timeout) except -1
cdef bint has_stopped(Keepalive* silence, int fd) noexcept nogil
