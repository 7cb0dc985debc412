from libc.stdint cimport int64_t, uint64_t
from pinwire._protocol.wire cimport METHODS

cdef enum:
    MIN_BITS = 16
    SIZE_CLASSES = 11  # by powers of two; the last holds everything from 64 MiB up
    SCATTERINGS = 3    # contiguous, in blocks, and finely strided
    RECORDS = 16       # how many classes of messages a connection keeps its own timings for

# Each is a power of two, so that the same methods apply to all the sizes in a class.
cdef enum:
    MIN_SPLIT = 256 << 10
    MIN_LARGE = 8 << 20
    MIN_NONTEMPORAL = 32 << 20  # a target that large would not stay in the cache

# What is timed.
cdef enum:
    EAGER_SEND
    FROM_PRIVATE
    FROM_SHARED
    ORIGINS

cdef enum:
    CLASSES = <int>ORIGINS * <int>SCATTERINGS * <int>SIZE_CLASSES

# What is known of one class of messages.
cdef struct Timings:
    int key                   # 1 + the number of that class, or 0 if the record is unused
    float cost[<int>METHODS]  # ns per byte; 0 until it is measured
    int due[<int>METHODS]     # messages until the method is tried again
    int trial
    int trial_left
    int share                 # the sender's part of a split, in 64ths; 0 until there has been one

cdef struct Tuner:
    Timings records[<int>RECORDS]

cdef int key_for(int origin, uint64_t nbytes, uint64_t runs) noexcept nogil
cdef Timings* timings_of(Tuner* tuner, int key) noexcept nogil
cdef int choose(Tuner* tuner, int key, int candidates, int guess, int likely) noexcept nogil
cdef void measure(Tuner* tuner, int key, int method, uint64_t nbytes, int64_t ns) noexcept nogil
