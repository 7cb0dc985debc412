from libc.stdint cimport uint32_t, uint64_t
from pinwire._devices.engine cimport MAX_HANDLE_BYTES
from pinwire._linux.atomics cimport Mutex
from pinwire._memory.cache.lru cimport LruEntry, Stats, LruTable

cdef enum:
    ALREADY_MAPPED = -1
    BLOCK = 2 << 20

# One whole allocation of one peer.
cdef struct Key:
    int device
    uint64_t base
    uint64_t length
    uint64_t generation
    uint32_t handle_size
    char handle[<int>MAX_HANDLE_BYTES]

# Both callbacks run under the cache's lock, so they must not use the cache or wait for the GIL. A
# mapping keeps a copy of its opener, so `context` must stay valid until `close`.
cdef struct Opener:
    # Returns 0, ALREADY_MAPPED or a positive errno.
    int (*open)(void* context, Key* key, char** address) noexcept nogil
    void (*close)(void* context, Key* key, char* address) noexcept nogil
    void* context

cdef struct IpcCache:
    Mutex guard
    Stats stats
    LruTable table
    uint64_t users  # one for the owner until `close_cache`, plus one for each open mapping
    uint32_t fork_generation

cdef struct Mapping:
    LruEntry entry  # comes first, so that an LruEntry* can be cast to the mapping
    Key key
    char* address
    Opener opener
    IpcCache* cache

cdef IpcCache* new_cache(uint64_t max_entries, uint64_t max_bytes) noexcept nogil
cdef int acquire(IpcCache* cache, Key* key, Opener* opener, Mapping** mapping) noexcept nogil
cdef void release(Mapping* mapping) noexcept nogil
cdef void forget(IpcCache* cache, int device, uint64_t base, uint64_t generation) noexcept nogil
cdef void invalidate(IpcCache* cache, int device, uint64_t start, uint64_t end) noexcept nogil
cdef Mapping* first_within(IpcCache* cache, int device, uint64_t start, uint64_t end) noexcept nogil
cdef void evict_idle(IpcCache* cache) noexcept nogil
cdef void close_cache(IpcCache* cache) noexcept nogil
