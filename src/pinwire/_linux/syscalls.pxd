from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.uio cimport iovec


cdef extern from "pinwire/_linux/syscalls.h" nogil:
    enum:
        EPOLL_BATCH "PW_EPOLL_BATCH"
        EPOLL_CLOEXEC
        FUTEX_OWNER_DIED
        MSG_DONTWAIT
        MSG_NOSIGNAL
        MSG_PEEK

    ctypedef struct Extras "pw_extras":
        int fd
        int pid
        bint lost

    int64_t now "pw_now"()
    bint futex_wait "pw_futex_wait"(uint32_t* word, uint32_t value, int64_t ns)
    int64_t coarse_now "pw_coarse_now"()
    void futex_block "pw_futex_block"(uint32_t* word, uint32_t value)
    void futex_wake "pw_futex_wake"(uint32_t* word)
    int epoll_create1(int flags)
    int epoll_add "pw_epoll_add"(int epoll, int fd)
    int epoll_add_as "pw_epoll_add_as"(int epoll, int fd, int key)
    void epoll_remove "pw_epoll_remove"(int epoll, int fd)
    int epoll_wait "pw_epoll_wait"(int epoll, int* fds, int ms)
    void await_readable "pw_await_readable"(int fd, int64_t ns)
    ssize_t send(int socket, const void* data, size_t size, int flags)
    ssize_t receive "pw_receive"(int socket, void* data, size_t size, int flags, Extras* extras)
    ssize_t recv(int socket, void* data, size_t size, int flags)
    ssize_t send_descriptor "pw_send_descriptor"(int socket, char byte, int fd)
    int start_thread "pw_start_thread"(
        void* (*run)(void*) noexcept nogil, void* argument, const char* name
    )
    ctypedef unsigned long pthread_t
    int start_joinable "pw_start_joinable"(
        pthread_t* thread, void* (*run)(void*) noexcept nogil, void* argument, const char* name
    )
    int pthread_join(pthread_t thread, void** result)
    int hold_until_death "pw_hold_until_death"(void* page)
    int pthread_atfork(
        void (*before)() noexcept nogil,
        void (*parent)() noexcept nogil,
        void (*child)() noexcept nogil,
    )


cdef extern from "<sched.h>" nogil:
    int sched_getcpu()
    int sched_yield()


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK

    int eventfd(unsigned int value, int flags)
    int eventfd_write(int fd, uint64_t value)


cdef extern from "<fcntl.h>" nogil:
    enum:
        F_GET_SEALS
        F_SEAL_SHRINK
        O_CLOEXEC

    int dup3(int source, int target, int flags)


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int pid, iovec* local, size_t, iovec* remote, size_t, size_t flags)
    ssize_t process_vm_writev(int pid, iovec* local, size_t, iovec* remote, size_t, size_t flags)


cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR

    cdef struct dirent:
        char d_name[256]

    DIR* opendir(const char* path)
    dirent* readdir(DIR* folder)
    int closedir(DIR* folder)


# The calls below create shared memory, and allocate and free its pages, without the GIL.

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
        FALLOC_FL_KEEP_SIZE
        FALLOC_FL_PUNCH_HOLE

    int fallocate(int fd, int mode, int64_t offset, int64_t length)


cdef enum:
    # Older headers lack these.
    MADV_POPULATE_WRITE = 23  # from Linux 5.14
    MADV_COLLAPSE = 25        # from Linux 6.1
