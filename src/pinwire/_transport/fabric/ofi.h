/* Lets one build use every libfabric release from 1.17 on. Nothing here links to the library. */
#pragma once
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <signal.h>
#include <string.h>

/* Later releases add to the end of these structures, so each is padded with zeros. */
typedef struct {
    struct fi_mr_attr attr;
    char spare[128];
    struct iovec span;
    struct {
        int fd;
        uint64_t offset;
        size_t length;
        void *base;
    } dmabuf; /* struct fi_mr_dmabuf, from 1.20 */
    uint64_t flags;
} pw_mr_request;

typedef struct {
    struct fi_cq_err_entry entry;
    char spare[64];
} pw_cq_error;

typedef struct {
    struct fi_eq_err_entry entry;
    char spare[64];
} pw_eq_error;

/* A struct fi_eq_cm_entry, with room for the data of a request. */
typedef struct {
    fid_t fid;
    struct fi_info *info;
    char data[256];
} pw_cm_event;

/* The file from which a symbol was loaded. */
static inline const char *pw_file_of(void *symbol) {
    Dl_info found = {0};
    dladdr(symbol, &found);
    return found.dli_fname;
}

#define PW_MR_DMABUF (1ULL << 40)

static inline void pw_ask_for_span(pw_mr_request *r, uint64_t address, uint64_t length) {
    memset(r, 0, sizeof *r);
    r->span = (struct iovec){(void *)address, length};
    r->attr.mr_iov = &r->span;
    r->attr.iov_count = 1;
}

static inline void pw_ask_for_dmabuf(pw_mr_request *r, int fd, uint64_t offset, uint64_t length,
                                     uint64_t base) {
    memset(r, 0, sizeof *r);
    r->dmabuf = (__typeof__(r->dmabuf)){fd, offset, length, (void *)base};
    r->attr.mr_iov = (const void *)&r->dmabuf; /* mr_iov and dmabuf share a union */
    r->attr.iov_count = 1;
    r->flags = PW_MR_DMABUF;
}

static inline void pw_name_device(pw_mr_request *r, int iface, int number) {
    r->attr.iface = iface;
    r->attr.device.cuda = number; /* every member of this union starts with an int */
}

/* Some libraries that libfabric links to take over signals as they load. */
typedef struct {
    struct sigaction actions[NSIG];
    sigset_t mask;
} pw_signals;

/* Saves the handlers and blocks every signal, so that threads a provider starts block them too. */
static inline void pw_save_signals(pw_signals *saved) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved->mask);
    memset(saved->actions, 0, sizeof saved->actions);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &saved->actions[number]);
}

/* Restores the mask and the handlers, except any that another thread has since set from Python. */
static inline void pw_restore_signals(pw_signals *saved) {
    Dl_info python = {0}, owner;
    struct sigaction found;
    dladdr((void *)Py_IsInitialized, &python);
    for (int number = 1; number < NSIG; number++)
        if (!sigaction(number, NULL, &found) &&
            found.sa_handler != saved->actions[number].sa_handler &&
            dladdr((void *)found.sa_handler, &owner) && owner.dli_fbase != python.dli_fbase)
            sigaction(number, &saved->actions[number], NULL);
    pthread_sigmask(SIG_SETMASK, &saved->mask, NULL);
}
