from libc.stdint cimport uint32_t, uint64_t


cdef extern from "pinwire/_linux/atomics.h" nogil:
    # Loads acquire and stores release. Everything else is sequentially consistent.
    uint32_t load "pw_load"(uint32_t* word)
    uint64_t load64 "pw_load"(uint64_t* word)
    void store "pw_store"(uint32_t* word, uint32_t value)
    void store64 "pw_store"(uint64_t* word, uint64_t value)
    uint32_t swap "pw_swap"(uint32_t* word, uint32_t value)
    uint32_t add "pw_add"(uint32_t* word, int value)
    uint32_t set_bits "pw_set_bits"(uint32_t* word, uint32_t bits)
    uint32_t replace "pw_replace"(uint32_t* word, uint32_t expected, uint32_t value)
    void fence "pw_fence"()
    void barrier "pw_barrier"()
    void pause "pw_pause"()
    void prefetch_for_write "pw_prefetch_for_write"(const void* line)

    ctypedef struct Mutex "pw_mutex":
        uint32_t state
        uint32_t waiters

    void lock "pw_lock"(Mutex* mutex)
    void lock_last "pw_lock_last"(Mutex* mutex)
    void lock_releasing_gil "pw_lock_releasing_gil"(Mutex* mutex)
    void* release_gil_if_held "pw_release_gil_if_held"()
    void restore_gil "pw_restore_gil"(void* thread)
    void unlock "pw_unlock"(Mutex* mutex)
