# Decides when an injected fault fires. The same seed gives the same sequence.

from libc.stdint cimport uint32_t, uint64_t

cdef struct Dice:
    uint32_t numerator
    uint32_t denominator
    uint64_t state


cdef inline int load_dice(Dice* dice, object fault) except -1:
    if fault is not None:
        dice.numerator, dice.denominator, dice.state = fault
    return 0


cdef inline bint fires(Dice* dice) noexcept nogil:
    if dice.numerator == 0:
        return False
    dice.state += 0x9E3779B97F4A7C15ULL  # SplitMix64
    cdef uint64_t bits = (dice.state ^ dice.state >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return (bits ^ bits >> 31) % dice.denominator < dice.numerator
