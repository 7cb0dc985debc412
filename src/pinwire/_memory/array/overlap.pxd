from libc.stdint cimport int64_t
from pinwire._memory.array.layout cimport MAX_AXES, Axis, Piece

# The set of bytes that a piece covers, without regard to their order.
cdef struct Outline:
    int64_t lowest
    int ndim
    Axis axes[<int>MAX_AXES]            # sorted by stride; all strides are made positive
    int64_t extents[<int>MAX_AXES + 1]  # extents[n] is the span of the n innermost axes

cdef bint may_overlap(Piece* first, Piece* second, int64_t* effort) noexcept nogil
cdef bint may_overlap_itself(Piece* piece) noexcept nogil
