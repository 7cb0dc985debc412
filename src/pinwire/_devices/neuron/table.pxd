from libc.stdint cimport uint64_t

from pinwire._linux.atomics cimport Mutex

ctypedef int (*Order)(const void*, const void*) noexcept nogil

cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** root, Order order)
    void* tfind(const void* key, void** root, Order order)
    void* tdelete(const void* key, void** root, Order order)

cdef struct TensorEntry:
    uint64_t base
    uint64_t length
    uint64_t generation
    void* handle
    int core

# All zeros is an empty table.
cdef struct TensorTable:
    Mutex guard
    void* root

cdef bint insert(TensorTable* table, TensorEntry* entry) noexcept
cdef void remove(TensorTable* table, TensorEntry* entry) noexcept
cdef TensorEntry* peek(TensorTable* table, uint64_t start, uint64_t length) noexcept nogil
cdef TensorEntry look_up(TensorTable* table, uint64_t start, uint64_t length) noexcept nogil
