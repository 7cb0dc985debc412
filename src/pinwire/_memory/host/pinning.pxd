from libc.stdint cimport uint32_t, uint64_t
from pinwire._devices.engine cimport Engine, Release
from pinwire._memory.cache.lru cimport LruEntry
from pinwire._memory.cache.interval_tree cimport Range

cdef enum:
    MAX_PINS = 4096
    MAX_PIN_SIZE = 64 << 20  # pinning this much takes a few ms, with the channel locked

# This process's mapping of an arena, either its own or a peer's.
cdef struct Mapped:
    Range range       # comes first, so that a Range* from the index can be cast to this
    uint32_t* epoch   # points into the arena's header

cdef struct Pin:
    LruEntry entry       # comes first, for the same cast; its range is in the arena's mapping
    char* alias       # a pinned second mapping of the pages, or NULL if pinning failed
    uint32_t* epoch
    uint32_t pinned_in
    Release undo

cdef void enrol(char* base, uint64_t length, uint32_t* epoch) noexcept nogil
cdef void forget(char* base, uint64_t length) noexcept nogil
cdef Pin* acquire(Engine engine, char* start, uint64_t size) noexcept nogil
cdef void release(Pin* pin) noexcept nogil
cdef void expire(bint everything) noexcept nogil

cdef extern from "<sys/mman.h>" nogil:
    enum:
        MREMAP_MAYMOVE

    void* mremap(void* old, size_t old_size, size_t new_size, int flags)

cdef extern from "<unistd.h>" nogil:
    enum:
        _SC_PHYS_PAGES

    long sysconf(int name)
