from libc.stdint cimport uint64_t


cdef extern from "pinwire/_linux/userfault.h" nogil:
    int create "pw_userfault_open"()
    int watch "pw_userfault_watch"(int fd, uint64_t start, uint64_t length)
    int probe "pw_userfault_probe"(int fd, uint64_t start, uint64_t length)
    void wait "pw_userfault_wait"(int fd)
    int read "pw_userfault_read"(int fd, uint64_t* start, uint64_t* end)
