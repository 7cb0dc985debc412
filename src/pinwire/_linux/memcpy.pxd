cdef extern from "pinwire/_linux/memcpy.h" nogil:
    void copy_nontemporal "pw_copy_nontemporal"(char* target, const char* source, size_t size)
    void copy_cached "pw_copy"(char* target, const char* source, size_t size)
    void prefetch "__builtin_prefetch"(const char* addr)
    void prefetch_to_l2 "pw_prefetch_to_l2"(const char* addr)
    bint copies_by_movsb "pw_copies_by_movsb"()
