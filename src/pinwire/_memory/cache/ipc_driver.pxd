from pinwire._memory.cache.mappings cimport IpcCache, Key, Mapping, Opener


cdef class Driver:
    cdef IpcCache* cache
    cdef Opener opener

    cdef IpcCache* opened(self) except NULL


cdef class Held:
    cdef Mapping* mapping
    cdef readonly size_t address


cdef int call_open(void* context, Key* key, char** mapped) noexcept nogil
cdef void call_close(void* context, Key* key, char* mapped) noexcept nogil
cdef tuple unpack(Key* key)
