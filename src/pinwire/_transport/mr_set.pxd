# The registrations that an operation holds, on a link whose peer reads memory directly.

from libc.stdint cimport uint64_t

cdef struct Registered:
    uint64_t start
    uint64_t end
    uint64_t origin  # what the peer subtracts from an address
    uint64_t key
    void* descriptor  # the local descriptor, from `fi_mr_desc`

# The entries are sorted by start, and none lies within another.
cdef struct MrTable:
    Registered* entries
    size_t count

cdef class MrSet:
    cdef MrTable reach
    cdef list leases

cdef Registered* find(MrTable* reach, uint64_t start, uint64_t length) noexcept nogil
