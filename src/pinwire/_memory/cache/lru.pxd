from libc.stdint cimport uint64_t
from pinwire._memory.cache.interval_tree cimport Index, Range

# Why an entry left the index.
cdef enum Cause:
    DROPPED  # not counted in the statistics
    EVICTED
    INVALIDATED
    MERGED

cdef struct LruEntry:
    Range range  # comes first, so that a Range* from the index can be cast to the entry
    uint64_t holders
    bint listed  # in the index, where searches find it
    Cause cause
    LruEntry* older
    LruEntry* newer

cdef struct Queue:
    LruEntry* oldest
    LruEntry* newest

cdef struct Stats:
    uint64_t hits
    uint64_t misses
    uint64_t merges
    uint64_t evictions
    uint64_t invalidations
    uint64_t retries
    uint64_t entries  # `entries` and `bytes` count only listed entries
    uint64_t bytes

# To make an empty table, zero the struct and then set `stats` and the limits.
cdef struct LruTable:
    Index index
    Queue idle      # listed, and held by nobody
    Queue finished  # neither listed nor held: for the owner to close
    uint64_t max_entries
    uint64_t max_bytes
    Stats* stats

cdef void add(LruTable* table, LruEntry* entry) noexcept nogil
cdef void hold(LruTable* table, LruEntry* entry) noexcept nogil
cdef bint release(LruTable* table, LruEntry* entry) noexcept nogil
cdef void retire(LruTable* table, LruEntry* entry, Cause cause) noexcept nogil
cdef void invalidate(LruTable* table, int space, uint64_t start, uint64_t end) noexcept nogil
cdef uint64_t evict_idle(LruTable* table) noexcept nogil
cdef void retire_all(LruTable* table) noexcept nogil
cdef LruEntry* take_finished(LruTable* table) noexcept nogil
cdef LruEntry* containing(LruTable* table, int space, uint64_t start, uint64_t end) noexcept nogil
cdef LruEntry* overlapping(
    LruTable* table, int space, uint64_t start, uint64_t end, LruEntry* after
) noexcept nogil
