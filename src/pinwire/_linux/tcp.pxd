from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.uio cimport iovec


cdef extern from "pinwire/_linux/tcp.h" nogil:
    enum:
        POLLIN  # epoll's events have the same values
        POLLOUT
        SHUT_WR
        SHUT_RDWR

    ssize_t send_runs "pw_send_runs"(int socket, iovec* runs, size_t count)
    ssize_t receive_runs "pw_receive_runs"(int socket, iovec* runs, size_t count)
    int look "pw_look"(int fd, int events)
    int await_events "pw_await"(int fd, int events, int alarm, int64_t ns)
    void epoll_change "pw_epoll_change"(int epoll, int fd, int events)
    int64_t send_room "pw_send_room"(int socket)
    int unacknowledged "pw_unacknowledged"(int socket)
    bint awaits_answer "pw_awaits_answer"(int socket, uint32_t* received, uint32_t* silent_ms)
    int shutdown(int socket, int how)


cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_read(int fd, uint64_t* value)
