cdef extern from "pinwire/_transport/fabric/workarounds/shared_signal.h" nogil:
    int pair "pw_shared_pair"[2]
    bint is_sharing "pw_is_sharing"  # each thread has its own

    bint redirect "pw_redirect"(void* inside, const char* name, void* replacement)
    int shared_socketpair "pw_socketpair"(int family, int type, int protocol, int* pair)
    int close_unless_shared "pw_close"(int fd)

cdef void install(void* inside) noexcept nogil
cdef void share(bint on) noexcept nogil
