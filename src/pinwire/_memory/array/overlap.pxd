from libc.stdint cimport int64_t
from pinwire._memory.array.layout cimport MAX_AXES, Axis, Piece

# The bytes that a piece covers, whatever their order.
cdef struct Outline:
    int64_t lowest
    int ndim
    Axis axes[<int>MAX_AXES]            # by stride, which is positive
    int64_t extents[<int>MAX_AXES + 1]  # of a run, and then with one axis more each

cdef bint may_overlap(Piece* first, Piece* second, int64_t* effort) noexcept nogil
cdef bint may_overlap_itself(Piece* piece) noexcept nogil
