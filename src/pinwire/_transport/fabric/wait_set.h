#pragma once
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

/* Adds, changes or removes `fd`, whose events are to be reported as those of `name`. */
static inline int pw_epoll_set(int epoll, int change, int fd, uint32_t events, int name) {
    struct epoll_event event = {.events = events, .data.fd = name};
    return epoll_ctl(epoll, change, fd, &event);
}

static inline int pw_new_timer(void) {
    return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
}

/* Starts the timer, or stops it if `ns` is 0. Either way, an earlier expiry is cleared. */
static inline void pw_set_timer(int timer, int64_t ns) {
    struct itimerspec when = {.it_value = {ns / 1000000000, ns % 1000000000}};
    timerfd_settime(timer, 0, &when, NULL);
}
