from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.wire cimport METHODS

cdef enum:
    MIN_BITS = 16
    SIZE_CLASSES = 11  # by powers of two; the last holds everything from 64 MiB up

# Each is a power of two, so that the same methods apply to all the sizes in a class.
cdef enum:
    MIN_SPLIT = 256 << 10
    MIN_LARGE = 8 << 20
    MIN_NONTEMPORAL = 32 << 20  # a target that large would not stay in the cache

cdef struct Timings:
    float cost[<int>METHODS]  # ns per byte; 0 until it is measured
    int due[<int>METHODS]     # messages until the method is tried again
    int trial
    int trial_left
    bint fresh                # this is the first trial of that method

cdef struct Tuner:
    Timings records[<int>SIZE_CLASSES]

cdef int choose(Tuner* tuner, uint64_t nbytes, int candidates) noexcept nogil
cdef void measure(Tuner* tuner, uint64_t nbytes, int method, int64_t ns) noexcept nogil
