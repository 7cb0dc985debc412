from libc.stdint cimport int64_t, uint64_t
from pinwire._coll.call cimport Part
from pinwire._coll.communicator cimport Communicator, PartCursor
from pinwire._memory.array.layout cimport Cursor

cdef enum:
    MIN_MAPPED = 64 << 10  # a smaller part is not worth the extra round
    MIN_CMA = 2 << 20      # below this, pinning its pages takes longer than a second copy
    READ_STEP = 2 << 20

# Where a part lies in its owner's memory.
cdef struct Offer:
    uint64_t way       # BY_MAPPING, BY_CMA, or 0 if the part goes through the buffers
    uint64_t position  # an address for CMA, and otherwise an offset in the arena
    int64_t fd
    uint64_t inode

cdef bint make(Communicator comm, Part* part, int ways, Offer* offer) noexcept nogil
cdef char* find_mapped(Communicator comm, int index, Offer* offer, uint64_t size) noexcept nogil
cdef unsigned read(
    Communicator comm, int index, Offer* offer, PartCursor* target, uint64_t size
) noexcept nogil
cdef int confirm(Communicator comm) noexcept nogil


cdef inline char* flat_at(Cursor* cursor, uint64_t size) noexcept nogil:
    # The address of the next `size` bytes if they are contiguous, and otherwise NULL.
    if cursor.piece.axes != NULL or cursor.piece.nbytes - cursor.offset < size:
        return NULL
    return cursor.piece.base + cursor.offset
