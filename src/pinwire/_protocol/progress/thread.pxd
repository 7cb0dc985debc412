from pinwire._protocol.channel cimport Channel

cdef enum:
    TICK_MS = 200       # how often peers' life pages are looked at
    TURN = 1000000      # ns on one channel before the others get theirs
    LINGER = 50000      # ns to wait for the next part of a transfer
    IDLE_BLOCK_SECONDS = 2

cdef int ensure_started() except -1

cdef void* run(void* unused) noexcept nogil
cdef void serve_needy(int which) noexcept nogil
cdef void serve(Channel channel, bint called) noexcept nogil
