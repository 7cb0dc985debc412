from pinwire._memory.cache.mappings cimport IpcCache, Mapping, Opener

cdef class Driver:
    cdef IpcCache* cache
    cdef Opener opener

    cdef IpcCache* opened(self) except NULL

cdef class Held:
    cdef Mapping* mapping
    cdef readonly size_t address
