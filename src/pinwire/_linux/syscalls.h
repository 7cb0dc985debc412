/* System calls whose arguments need macros, unions or varargs. */
#pragma once
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static inline int64_t pw_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* Sleeps while the shared word holds `value`. True if a signal ended the sleep. */
static inline int pw_futex_wait(uint32_t *word, uint32_t value, int64_t ns) {
    struct timespec t = {ns / 1000000000, ns % 1000000000};
    return syscall(SYS_futex, word, FUTEX_WAIT, value, &t, NULL, 0) < 0 && errno == EINTR;
}

/* The same without a time limit. It too can return early, so the caller looks again. */
static inline void pw_futex_block(uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, NULL, NULL, 0);
}

static inline void pw_futex_wake(uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Adds `fd` as edge-triggered, so that nobody has to drain it. */
/* `pw_epoll_wait` reports the events of `fd` under the number `key`. */
static inline int pw_epoll_add_as(int epoll, int fd, int key) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLRDHUP | EPOLLET, .data.fd = key};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
}

static inline int pw_epoll_add(int epoll, int fd) {
    return pw_epoll_add_as(epoll, fd, fd);
}

static inline void pw_epoll_remove(int epoll, int fd) {
    epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL);
}

#define PW_EPOLL_BATCH 64

static inline int pw_epoll_wait(int epoll, int *fds, int ms) {
    struct epoll_event events[PW_EPOLL_BATCH];
    int count = epoll_wait(epoll, events, PW_EPOLL_BATCH, ms);
    for (int i = 0; i < count; i++)
        fds[i] = events[i].data.fd;
    return count;
}

/* Unlike epoll_wait, this takes a timeout that is finer than a millisecond. */
static inline void pw_await_readable(int fd, int64_t ns) {
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    struct timespec t = {ns / 1000000000, ns % 1000000000};
    ppoll(&watched, 1, &t, NULL);
}

/* The ancillary data that arrived with some bytes on a Unix socket. */
typedef struct {
    int fd;   /* the first descriptor, or -1 */
    int pid;  /* the sender in our PID namespace, or 0 */
    int lost; /* a descriptor was dropped, as happens at the descriptor limit */
} pw_extras;

static inline ssize_t pw_receive(int socket, void *data, size_t size, int flags, pw_extras *out) {
    union {
        struct cmsghdr align;
        char bytes[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(sizeof(int))];
    } control;
    struct iovec part = {data, size};
    struct msghdr m = {.msg_iov = &part, .msg_iovlen = 1,
                       .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t got = recvmsg(socket, &m, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *out = (pw_extras){-1, 0, got > 0 && (m.msg_flags & MSG_CTRUNC)};
    for (struct cmsghdr *c = got > 0 ? CMSG_FIRSTHDR(&m) : NULL; c; c = CMSG_NXTHDR(&m, c)) {
        if (c->cmsg_type == SCM_CREDENTIALS)
            out->pid = ((struct ucred *)CMSG_DATA(c))->pid;
        if (c->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t i = 0; i < (c->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
            int fd = ((int *)CMSG_DATA(c))[i];
            if (out->fd < 0)
                out->fd = fd;
            else
                close(fd);
        }
    }
    return got;
}

static inline ssize_t pw_send_descriptor(int socket, char byte, int fd) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                            .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec part = {&byte, 1};
    struct msghdr m = {.msg_iov = &part, .msg_iovlen = 1,
                       .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    return sendmsg(socket, &m, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Starts a thread with all signals blocked. Returns 0 or an errno. */
static inline int pw_start_joinable(pthread_t *thread, void *(*run)(void *), void *argument,
                                    const char *name) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

/* The same, for a thread that nobody joins. */
static inline int pw_start_thread(void *(*run)(void *), void *argument, const char *name) {
    pthread_t thread;
    int error = pw_start_joinable(&thread, run, argument, name);
    if (!error)
        pthread_detach(thread);
    return error;
}

/* Locks a robust mutex at `page`, to be held until the calling thread dies. Returns the offset of
 * the futex word that the kernel then marks, or -1. C libraries place that word differently, so it
 * is found by its value, the thread id. */
static inline int pw_hold_until_death(void *page) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    if (pthread_mutex_init(page, &kind) || pthread_mutex_lock(page))
        return -1;
    for (size_t i = 0; i < sizeof(pthread_mutex_t) / 4; i++)
        if (((uint32_t *)page)[i] == (uint32_t)syscall(SYS_gettid))
            return i * 4;
    return -1;
}

/* Several times faster than `pw_now`, and at most a few milliseconds behind it. */
static inline int64_t pw_coarse_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
