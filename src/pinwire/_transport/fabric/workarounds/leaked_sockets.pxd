from libc.stdint cimport uint64_t
from pinwire._util.buffer cimport Buffer

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR
    struct dirent:
        char d_name[256]

    DIR* opendir(const char* path)
    dirent* readdir(DIR* folder)
    int closedir(DIR* folder)

cdef extern from "<sys/socket.h>" nogil:
    ctypedef unsigned int socklen_t
    struct sockaddr

    int getsockname(int fd, sockaddr* name, socklen_t* size)

cdef struct Suspect:
    int fd
    uint64_t inode

cdef void find(Buffer* suspects, const char* name, size_t size) noexcept nogil
cdef void close_all(Buffer* suspects) noexcept nogil
