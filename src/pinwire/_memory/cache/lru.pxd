from libc.stdint cimport uint64_t
from pinwire._memory.cache.interval_tree cimport Index, Range

# Why an entry left the index.
cdef enum Cause:
    DROPPED  # counted nowhere
    EVICTED
    INVALIDATED
    MERGED

cdef struct Entry:
    Range range  # first, so that what the index finds is the entry
    uint64_t holders
    bint listed  # in the index, where searches find it
    Cause cause
    Entry* older
    Entry* newer

cdef struct Queue:
    Entry* oldest
    Entry* newest

cdef struct Stats:
    uint64_t hits
    uint64_t misses
    uint64_t merges
    uint64_t evictions
    uint64_t invalidations
    uint64_t retries
    uint64_t entries  # listed ones, as are the bytes
    uint64_t bytes

# All zeros but for `stats` and the limits is an empty table.
cdef struct Table:
    Index index
    Queue idle      # listed, and held by nobody
    Queue finished  # neither listed nor held: for the owner to close
    uint64_t max_entries
    uint64_t max_bytes
    Stats* stats

cdef void add(Table* table, Entry* entry) noexcept nogil
cdef void hold(Table* table, Entry* entry) noexcept nogil
cdef bint release(Table* table, Entry* entry) noexcept nogil
cdef void retire(Table* table, Entry* entry, Cause cause) noexcept nogil
cdef void invalidate(Table* table, int space, uint64_t start, uint64_t end) noexcept nogil
cdef uint64_t evict_idle(Table* table) noexcept nogil
cdef void retire_all(Table* table) noexcept nogil
cdef Entry* take_finished(Table* table) noexcept nogil
cdef Entry* containing(Table* table, int space, uint64_t start, uint64_t end) noexcept nogil
cdef Entry* overlapping(
    Table* table, int space, uint64_t start, uint64_t end, Entry* after
) noexcept nogil

cdef void keep_limits(Table* table) noexcept nogil
cdef void enqueue(Queue* queue, Entry* entry) noexcept nogil
cdef void dequeue(Queue* queue, Entry* entry) noexcept nogil
