from libc.stdint cimport uint64_t

from pinwire._linux.atomics cimport Mutex

ctypedef int (*Order)(const void*, const void*) noexcept nogil

cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** root, Order order)
    void* tfind(const void* key, void** root, Order order)
    void* tdelete(const void* key, void** root, Order order)

cdef struct Entry:
    uint64_t base
    uint64_t length
    uint64_t generation
    void* handle
    int core

# All zeros is an empty table.
cdef struct Table:
    Mutex guard
    void* root

cdef int compare(const void* first, const void* second) noexcept nogil
cdef bint insert(Table* table, Entry* entry) noexcept
cdef void remove(Table* table, Entry* entry) noexcept
cdef Entry* peek(Table* table, uint64_t start, uint64_t length) noexcept nogil
cdef Entry look_up(Table* table, uint64_t start, uint64_t length) noexcept nogil
