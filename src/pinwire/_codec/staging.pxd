from libc.stdint cimport uint32_t, uint64_t
from pinwire._codec.scatter_plan cimport ScatterPlan
from pinwire._codec.packed cimport Packed
from pinwire._memory.array.layout cimport Piece

cdef struct ByteRange:
    uint64_t start
    uint64_t end
    uint32_t number

cdef int mark_overlaps(Packed target) except -1
cdef int stage(Packed target) except -1
cdef int finish(Packed target, ScatterPlan plan) except -1
cdef int snapshot(Packed source) except -1
cdef int copy(Piece* target, Piece* source) except -1
cdef void sort_ranges(ByteRange* ranges, uint32_t count) noexcept


cdef inline Piece* arrays_of(Packed packed) noexcept:
    # A structure's first piece is its skeleton.
    return <Piece*>packed.pieces.data + (packed.holders is not None)
