from libc.stdint cimport uint64_t
from pinwire._codec.packed cimport Packed
from pinwire._memory.array.layout cimport Piece

cdef enum:
    ALWAYS_STAGED = 64 << 10
    MAX_STAGED = 32 << 20

cdef int take_views(Packed packed, bint writable=*) except -1
cdef int release_copied(Packed packed) except -1
cdef bint make_mappable(Packed packed) except -1

cdef bint is_shared(Piece* piece, uint64_t loans) noexcept
