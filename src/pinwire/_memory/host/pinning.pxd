from libc.stdint cimport uint32_t, uint64_t
from pinwire._devices.engine cimport Engine, Release
from pinwire._memory.cache.lru cimport LruEntry
from pinwire._memory.cache.interval_tree cimport Range

cdef enum:
    MAX_PINS = 4096
    MAX_PIN_SIZE = 64 << 20  # takes a few milliseconds, for which the channel is locked

# An arena as this process has mapped it, be it its own or a peer's.
cdef struct Mapped:
    Range range       # first, so that what the index finds is this
    uint32_t* epoch   # in the arena's header

cdef struct Pin:
    LruEntry entry       # first, likewise. Its range lies in the arena's mapping
    char* alias       # the same pages, pinned. NULL if the driver refused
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
        _SC_PAGESIZE
        _SC_PHYS_PAGES

    long sysconf(int name)
