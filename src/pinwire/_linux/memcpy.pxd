cdef extern from "pinwire/_linux/memcpy.h" nogil:
    void copy_past_cache "pw_copy_past_cache"(char* target, const char* source, size_t size)
    void copy_cached "pw_copy"(char* target, const char* source, size_t size)
    void prefetch "__builtin_prefetch"(const char* place)
