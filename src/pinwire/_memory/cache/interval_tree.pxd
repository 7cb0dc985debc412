from libc.stdint cimport uint32_t, uint64_t

# The half-open range [start, end) of one address space. Ranges may overlap.
cdef struct Range:
    uint64_t start
    uint64_t end
    Range* same_bucket
    int space
    uint32_t rank    # the treap's random priority; no child outranks its parent
    uint64_t reach   # the greatest `end` in this subtree
    Range* left
    Range* right

# A zeroed struct is an empty index.
cdef struct Index:
    Range* root
    Range** buckets
    uint64_t bucket_count
    uint64_t count
    uint64_t additions

cdef void add(Index* index, Range* item) noexcept nogil
cdef void remove(Index* index, Range* item) noexcept nogil
cdef void clear(Index* index) noexcept nogil
cdef void fetch_ahead(Index* index, uint64_t start) noexcept nogil
cdef Range* containing(Index* index, int space, uint64_t start, uint64_t end) noexcept nogil
cdef Range* overlapping(
    Index* index, int space, uint64_t start, uint64_t end, Range* after
) noexcept nogil
