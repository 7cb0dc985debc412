/* userfaultfd, used only to learn that memory has been unmapped, moved or discarded. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

/* Returns a descriptor, or minus an errno. */
static inline int pw_userfault_open(void) {
    int fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
    if (fd < 0 && errno == EINVAL) /* before Linux 5.11 */
        fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return -errno;
    struct uffdio_api api = {
        .api = UFFD_API,
        .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE};
    if (ioctl(fd, UFFDIO_API, &api) == 0)
        return fd;
    int error = errno;
    close(fd);
    return -error;
}

/* Registers a range for events, and returns 0 or an errno. It uses write-protect mode, which raises
 * no faults while nothing is protected. In missing mode, a system call that wrote to an untouched
 * page would fail. */
static inline int pw_userfault_watch(int fd, uint64_t start, uint64_t length) {
    struct uffdio_register request = {.range = {start, length}, .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(fd, UFFDIO_REGISTER, &request) ? errno : 0;
}

/* Tests for a change in progress, with no side effect. Returns EAGAIN from the start of a change to
 * any watched memory until its event has been read; otherwise 0, or EINVAL for an empty range. */
static inline int pw_userfault_probe(int fd, uint64_t start, uint64_t length) {
    struct uffdio_writeprotect request = {
        .range = {start, length}, .mode = UFFDIO_WRITEPROTECT_MODE_DONTWAKE};
    return ioctl(fd, UFFDIO_WRITEPROTECT, &request) ? errno : 0;
}

static inline void pw_userfault_wait(int fd) {
    poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
}

/* Reads the range of one event, which unblocks the thread that caused it. Returns 0 or an errno. */
static inline int pw_userfault_read(int fd, uint64_t *start, uint64_t *end) {
    struct uffd_msg message;
    ssize_t size = read(fd, &message, sizeof message);
    if (size != sizeof message)
        return size < 0 ? errno : EIO;
    if (message.event == UFFD_EVENT_REMAP) {
        *start = message.arg.remap.from;
        *end = message.arg.remap.from + message.arg.remap.len;
    } else {
        *start = message.arg.remove.start;
        *end = message.arg.remove.end;
    }
    return 0;
}
