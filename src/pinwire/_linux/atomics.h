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
/* Stops the compiler from rereading shared memory in place of a local copy that was validated. */
#define pw_barrier() __atomic_signal_fence(__ATOMIC_SEQ_CST)

/* Compare-and-swap. Returns the old value, which equals `expected` if the swap took place. */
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

/* Prefetches a cache line for writing, so that a later store need not wait for other cores. */
static inline void pw_prefetch_for_write(const void *line) {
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

/* Lets threads that are already waiting lock first, so that a loop that relocks cannot starve
 * them. */
static inline void pw_lock_last(pw_mutex *m) {
    for (int turns = 0; turns < 1000 && pw_load(&m->waiters); turns++)
        sched_yield();
    pw_lock(m);
}

/* Locks for a caller that may hold the GIL, and releases the GIL if the wait exceeds 5 ms. */
static inline void pw_lock_releasing_gil(pw_mutex *m) {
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
    const struct timespec timeout = {0, 5000000};
    while (!spins && pw_swap(&m->state, 2)) {
        if (syscall(SYS_futex, &m->state, FUTEX_WAIT_PRIVATE, 2, &timeout, NULL, 0) &&
            errno == ETIMEDOUT) {
            /* Retake the GIL before the mutex, so that the mutex is never held while waiting for
             * the GIL. */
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

/* For code that may be entered with the GIL or without. The result is for pw_restore_gil. */
static inline void *pw_release_gil_if_held(void) {
    PyThreadState *own = PyGILState_GetThisThreadState();
    return own && own == _PyThreadState_UncheckedGet() ? PyEval_SaveThread() : NULL;
}

static inline void pw_restore_gil(void *thread) {
    if (thread)
        PyEval_RestoreThread(thread);
}

#if defined(__aarch64__)
/* Callers rely on a read-modify-write being a full fence, as it is on x86-64. On Arm even a
 * sequentially consistent one may let a later access pass its write. The __sync builtins do not,
 * but they have no swap. The mutex above needs only to acquire and release. */
#undef pw_swap
#undef pw_add
#undef pw_set_bits
#define pw_swap(p, v) \
    ({ uint32_t pw_old = __atomic_exchange_n((p), (v), __ATOMIC_SEQ_CST); pw_fence(); pw_old; })
#define pw_add(p, v) __sync_add_and_fetch((p), (v))
#define pw_set_bits(p, v) __sync_or_and_fetch((p), (v))
#define pw_replace(p, expected, v) __sync_val_compare_and_swap((p), (expected), (v))
#endif
