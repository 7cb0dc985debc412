/* Non-blocking I/O on TCP sockets, and the calls that wait for them. */
#pragma once
#include <errno.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

static inline ssize_t pw_send_runs(int socket, struct iovec *runs, size_t count) {
    struct msghdr m = {.msg_iov = runs, .msg_iovlen = count};
    return sendmsg(socket, &m, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static inline ssize_t pw_receive_runs(int socket, struct iovec *runs, size_t count) {
    struct msghdr m = {.msg_iov = runs, .msg_iovlen = count};
    return recvmsg(socket, &m, MSG_DONTWAIT);
}

/* Polls without waiting. Returns those of `events` that are ready, and any error flags. */
static inline int pw_look(int fd, int events) {
    struct pollfd one = {fd, events, 0};
    return poll(&one, 1, 0) > 0 ? one.revents : 0;
}

/* Sleeps until `fd` has one of `events`, `alarm` is readable, or `ns` has passed. Returns 1 if
 * `alarm` is readable, -1 if a signal ended the sleep, and otherwise 0. */
static inline int pw_await(int fd, int events, int alarm, int64_t ns) {
    struct pollfd both[] = {{fd, events, 0}, {alarm, POLLIN, 0}};
    struct timespec t = {ns / 1000000000, ns % 1000000000};
    if (ppoll(both, 2, &t, NULL) < 0)
        return errno == EINTR ? -1 : 0;
    return both[1].revents != 0;
}

/* Changes the events to watch. One that is already ready is reported as a new edge. */
static inline void pw_epoll_change(int epoll, int fd, int events) {
    struct epoll_event event = {.events = events | EPOLLRDHUP | EPOLLET, .data.fd = fd};
    epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &event);
}

/* Returns about how many bytes a send would take now. A kernel that cannot say gives 0. */
static inline int64_t pw_send_room(int socket) {
    uint32_t memory[SK_MEMINFO_VARS];
    socklen_t size = sizeof memory;
    if (getsockopt(socket, SOL_SOCKET, SO_MEMINFO, memory, &size))
        return 0;
    int64_t unused = (int64_t)memory[SK_MEMINFO_SNDBUF] - memory[SK_MEMINFO_WMEM_QUEUED];
    return unused - unused / 16; /* the kernel also counts its own records of the bytes */
}

/* Returns how many bytes the other host has not acknowledged. A TCP FIN counts as one. */
static inline int pw_unacknowledged(int socket) {
    int count = 0;
    ioctl(socket, SIOCOUTQ, &count);
    return count;
}

/* Returns true if a probe or a segment of ours is unacknowledged. Also stores the number of
 * segments received, and the milliseconds since the last data or ACK arrived. */
static inline int pw_awaits_answer(int socket, uint32_t *received, uint32_t *silent_ms) {
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
    *received = info.tcpi_segs_in;
    *silent_ms = info.tcpi_last_ack_recv;
    if (info.tcpi_last_data_recv < *silent_ms) *silent_ms = info.tcpi_last_data_recv;
    return info.tcpi_probes || info.tcpi_retransmits || info.tcpi_unacked;
}
