# Shared memory whose pages are taken and given back without the GIL.

from libc.stdint cimport int64_t


cdef extern from "<sys/mman.h>" nogil:
    enum:
        MFD_ALLOW_SEALING
        MFD_CLOEXEC

    int memfd_create(const char* name, unsigned int flags)


cdef extern from "<fcntl.h>" nogil:
    enum:
        F_ADD_SEALS
        F_OFD_GETLK
        F_OFD_SETLK
        F_SEAL_GROW
        F_SEAL_SHRINK
        FALLOC_FL_KEEP_SIZE
        FALLOC_FL_PUNCH_HOLE

    int fallocate(int fd, int mode, int64_t offset, int64_t length)


cdef enum:
    HUGE_PAGE = 2 << 20
    # Older headers lack these.
    MADV_POPULATE_WRITE = 23  # from Linux 5.14
    MADV_COLLAPSE = 25        # from Linux 6.1
