from libc.stdint cimport uint64_t
from pinwire._memory.cache.mappings cimport IpcCache, Key
from pinwire._transport.shm.ring cimport Ring, Tail


cdef class Lane:
    cdef Ring writer, reader
    cdef Tail tail


cdef class Mappings:
    cdef IpcCache* cache
    cdef readonly int opened


cdef uint64_t mix(uint64_t number) noexcept nogil
cdef int open_mapping(void* context, Key* key, char** mapped) noexcept nogil
cdef void close_mapping(void* context, Key* key, char* mapped) noexcept nogil
