from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.wire cimport PUT

cdef enum:
    MIN_BITS = 16
    SIZE_CLASSES = 11     # by powers of two; the last holds everything from 64 MiB up
    CANDIDATES = <int>PUT # the ways before it

# Each is a power of two, so that the same ways suit all the sizes of a class.
cdef enum:
    MIN_SPLIT = 256 << 10
    MIN_LARGE = 8 << 20
    MIN_NONTEMPORAL = 32 << 20  # a target that large would not stay in the cache

cdef struct Timings:
    float cost[<int>CANDIDATES]  # ns a byte; 0 until it is measured
    int due[<int>CANDIDATES]     # messages until the way is tried again
    int trial
    int trial_left
    bint fresh                   # the trial is that way's first

cdef struct Tuner:
    Timings records[<int>SIZE_CLASSES]

cdef int choose(Tuner* tuner, uint64_t nbytes, bint may_get, bint may_split) noexcept nogil
cdef void measure(Tuner* tuner, uint64_t nbytes, int method, int64_t ns) noexcept nogil
