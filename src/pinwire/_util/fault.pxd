# Decides when an injected fault fires. The same seed gives the same sequence.

from libc.stdint cimport uint32_t, uint64_t

cdef struct FaultInjector:
    uint32_t numerator
    uint32_t denominator
    uint64_t state


cdef inline int load_injector(FaultInjector* injector, object fault) except -1:
    if fault is not None:
        injector.numerator, injector.denominator, injector.state = fault
    return 0


cdef inline bint fires(FaultInjector* injector) noexcept nogil:
    if injector.numerator == 0:
        return False
    injector.state += 0x9E3779B97F4A7C15ULL  # SplitMix64
    cdef uint64_t bits = (injector.state ^ injector.state >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return (bits ^ bits >> 31) % injector.denominator < injector.numerator
