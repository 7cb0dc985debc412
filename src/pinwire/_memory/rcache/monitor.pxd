from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    KNOWN = 64
    LOG_SIZE = 16384
    MAX_SETTLING_NS = 100_000_000

cdef struct Change:
    uint64_t start
    uint64_t end

# How far one cache has read the log.
cdef struct Reader:
    uint64_t position
    uint32_t forks

cdef str watch(uint64_t start, uint64_t end)
cdef bint settle() noexcept nogil
cdef void start_reading(Reader* reader) noexcept nogil
cdef bint next_change(Reader* reader, Change* change) noexcept nogil
