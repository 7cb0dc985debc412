from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._codec.scatter_plan cimport Landing
from pinwire._codec.packed cimport Parcel, Staged
from pinwire._memory.array.layout cimport Piece

cdef struct Extent:
    uint64_t start
    uint64_t end
    uint32_t number

cdef int doubt_overlaps(Parcel target) except -1
cdef int stage(Parcel target) except -1
cdef int finish(Parcel target, Landing landing) except -1
cdef int snapshot(Parcel source) except -1

cdef int by_start(const void* first, const void* second) noexcept nogil
cdef int doubt_sorted(Parcel target, Extent* extents, uint32_t count) except -1
cdef char* stand_in_for(Parcel parcel, uint64_t nbytes) except NULL
cdef bint fill(Parcel target, Landing landing, Staged* staged, bint check) except -1
cdef int copy(Piece* target, Piece* source) except -1
cdef uint32_t source_of(Parcel parcel, uint32_t number) noexcept


cdef inline Piece* arrays_of(Parcel parcel) noexcept:
    # A structure's first piece is its skeleton.
    return <Piece*>parcel.pieces.data + (parcel.holders is not None)
