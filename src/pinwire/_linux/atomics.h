/* Atomics in the C11 memory model, and a mutex built on them. */
#pragma once
#include <Python.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define pw_load(p) __atomic_load_n((p), __ATOMIC_ACQUIRE)
#define pw_store(p, v) __atomic_store_n((p), (v), __ATOMIC_RELEASE)
#define pw_swap(p, v) __atomic_exchange_n((p), (v), __ATOMIC_SEQ_CST)
#define pw_add(p, v) __atomic_add_fetch((p), (v), __ATOMIC_SEQ_CST)
#define pw_set_bits(p, v) __atomic_or_fetch((p), (v), __ATOMIC_SEQ_CST)
#define pw_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
/* Stops the compiler from reading shared memory again in place of a checked copy. */
#define pw_barrier() __atomic_signal_fence(__ATOMIC_SEQ_CST)

/* Returns what the word held: `expected` if it was replaced. */
static inline uint32_t pw_replace(uint32_t *word, uint32_t expected, uint32_t value) {
    __atomic_compare_exchange_n(word, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return expected;
}

static inline void pw_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory");
#endif
}

/* Starts to take a cache line from the other cores, so that a later write need not wait. */
static inline void pw_claim_line(const void *line) {
#if defined(__x86_64__)
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

typedef struct {
    uint32_t state; /* 0 free, 1 held, 2 held and someone may be asleep */
    uint32_t waiters;
} pw_mutex;

static inline void pw_lock(pw_mutex *m) {
    if (__builtin_expect(pw_replace(&m->state, 0, 1) == 0, 1))
        return;
    pw_add(&m->waiters, 1);
    int spins = 100;
    while (spins && (pw_load(&m->state) || pw_replace(&m->state, 0, 1))) {
        pw_pause();
        spins--;
    }
    if (!spins)
        while (pw_swap(&m->state, 2))
            syscall(SYS_futex, &m->state, FUTEX_WAIT_PRIVATE, 2, NULL, NULL, 0);
    pw_add(&m->waiters, -1);
}

/* For loops that take the lock again and again: those who already wait go first. */
static inline void pw_lock_last(pw_mutex *m) {
    for (int turns = 0; turns < 1000 && pw_load(&m->waiters); turns++)
        sched_yield();
    pw_lock(m);
}

/* For a caller that may hold the GIL. If the wait grows long, it goes on without the GIL. */
static inline void pw_lock_politely(pw_mutex *m) {
    if (__builtin_expect(pw_replace(&m->state, 0, 1) == 0, 1))
        return;
    PyThreadState *own = PyGILState_GetThisThreadState();
    if (!own || own != _PyThreadState_UncheckedGet())
        return pw_lock(m);
    pw_add(&m->waiters, 1);
    int spins = 100;
    while (spins && (pw_load(&m->state) || pw_replace(&m->state, 0, 1))) {
        pw_pause();
        spins--;
    }
    const struct timespec patience = {0, 5000000};
    while (!spins && pw_swap(&m->state, 2)) {
        if (syscall(SYS_futex, &m->state, FUTEX_WAIT_PRIVATE, 2, &patience, NULL, 0) &&
            errno == ETIMEDOUT) {
            /* The lock is never held while the GIL is awaited. */
            PyEval_SaveThread();
            while (pw_load(&m->state))
                usleep(200);
            PyEval_RestoreThread(own);
        }
    }
    pw_add(&m->waiters, -1);
}

static inline void pw_unlock(pw_mutex *m) {
    if (pw_swap(&m->state, 0) == 2)
        syscall(SYS_futex, &m->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}
