from libc.stdint cimport uint64_t

from pinwire._linux.atomics cimport Mutex

ctypedef int (*Order)(const void*, const void*) noexcept nogil

cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** root, Order order)
    void* tfind(const void* key, void** root, Order order)
    void* tdelete(const void* key, void** root, Order order)

cdef struct RangeEntry:
    uint64_t base
    uint64_t length
    uint64_t generation
    void* handle
    int core  # Neuron's

# All zeros is an empty table.
cdef struct RangeTable:
    Mutex guard
    void* root

cdef bint insert(RangeTable* table, RangeEntry* entry) noexcept nogil
cdef void remove(RangeTable* table, RangeEntry* entry) noexcept nogil
cdef RangeEntry* peek(RangeTable* table, uint64_t start, uint64_t length) noexcept nogil
cdef RangeEntry look_up(RangeTable* table, uint64_t start, uint64_t length) noexcept nogil
