# Decides when an injected fault fires. The same seed gives the same sequence.

from libc.stdint cimport uint32_t, uint64_t
from pinwire._util.splitmix cimport advance, scramble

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
    injector.state = advance(injector.state)
    return scramble(injector.state) % injector.denominator < injector.numerator
