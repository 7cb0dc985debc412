# SplitMix64, which serves as a hash and as a generator of repeatable random numbers.

from libc.stdint cimport uint64_t


cdef inline uint64_t scramble(uint64_t bits) noexcept nogil:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return bits ^ bits >> 31


cdef inline uint64_t advance(uint64_t state) noexcept nogil:
    return state + 0x9E3779B97F4A7C15ULL
