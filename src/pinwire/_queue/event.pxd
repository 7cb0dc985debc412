# An event count: a futex word that waiters sleep on until some condition may have changed.
#
# Its lowest bit says that someone may be asleep. It is no count of sleepers, which a kill would
# leave wrong: whoever wakes nobody clears it.

from libc.limits cimport INT_MAX
from libc.stdint cimport uint32_t
from pinwire._linux.atomics cimport add, load, replace


cdef extern from "pinwire/_linux/syscalls.h" nogil:
    enum:
        FUTEX_WAKE
        SYS_futex

    long syscall(long number, ...)


cdef inline uint32_t prepare_wait(uint32_t* event) noexcept nogil:
    # The caller checks its condition once more, and then sleeps while the word has this value.
    cdef uint32_t seen = load(event)
    while replace(event, seen, (seen + 2) | 1) != seen:
        seen = load(event)
    return (seen + 2) | 1


cdef inline void notify(uint32_t* event, int count) noexcept nogil:
    # The caller has changed the condition by an atomic operation, which is a full fence.
    if not load(event) & 1:
        return
    cdef uint32_t seen = add(event, 2)
    if syscall(SYS_futex, event, FUTEX_WAKE, count, NULL, NULL, 0) < count:
        replace(event, seen, (seen + 2) & ~1U)


cdef inline void notify_all(uint32_t* event) noexcept nogil:
    notify(event, INT_MAX)
