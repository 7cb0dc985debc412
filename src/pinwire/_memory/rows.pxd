from libc.stdint cimport int64_t, uint64_t
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.inspection cimport View

# Positions along an axis: those in `index` or, if that is NULL, `count` from `start` by `step`.
cdef struct RowSelection:
    int64_t* index
    int64_t start
    int64_t step
    int64_t count

cdef int describe_pool(Piece* pool, View* view, int axis) except -1
cdef void span_of(Piece* pool, Piece* span) noexcept nogil
cdef bint is_within(RowSelection* selection, int64_t rows) noexcept nogil
cdef int64_t select(Piece* pools, uint64_t count, RowSelection* selection, Buffer* memory) noexcept nogil
