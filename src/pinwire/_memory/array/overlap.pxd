from libc.stdint cimport int64_t
from pinwire._memory.array.layout cimport MOST_AXES, Axis, Piece

# The bytes that a piece covers, whatever their order.
cdef struct Outline:
    int64_t lowest
    int ndim
    Axis axes[<int>MOST_AXES]            # by stride, which is positive
    int64_t extents[<int>MOST_AXES + 1]  # of a run, and then with one axis more each

cdef bint may_overlap(Piece* first, Piece* second, int64_t* effort) noexcept nogil
cdef bint may_overlap_itself(Piece* piece) noexcept nogil

cdef void draw(Outline* outline, Piece* piece) noexcept nogil
cdef bint meet(
    Outline* first, int ndim, Outline* second, int other_ndim, int64_t gap, int64_t* effort
) noexcept nogil
