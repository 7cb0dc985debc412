from libc.stdint cimport int64_t, uint64_t
from pinwire._codec.parcel cimport Parcel
from pinwire._codec.table cimport Leaf, Table
from pinwire._memory.blocks cimport Block
from pinwire._memory.borrowing cimport Bundle
from pinwire._memory.buffers cimport Buffer
from pinwire._memory.layout cimport Cursor, Piece

cdef enum:
    SMALL_MESSAGE = 4096  # these, and small arrays in any message, are copied out of the scratch
    SMALL_ARRAY = 128

cdef class Landing:
    cdef Table message, target
    cdef Piece* target_pieces  # by entry; NULL if the receive allocates
    cdef Bundle* views
    cdef bint partial, fits
    cdef uint64_t most_allocated
    cdef Buffer memory, scratch, index
    cdef Piece* pieces         # the skeleton, and then one for each entry of the message
    cdef Block** blocks        # by entry
    cdef uint64_t block_count

    cdef int aim_at(self, Parcel target, bint partial) except -1
    cdef int place(
        self, char* meta, uint64_t meta_size, uint64_t nbytes, uint64_t most_kept, Cursor* cursor
    ) noexcept nogil
    cdef void copy_rest(self) noexcept nogil
    cdef void clear(self) noexcept nogil

    cdef bint has_its_views(self) noexcept nogil
    cdef bint match(self) noexcept nogil
    cdef int64_t find_target(self, uint64_t number) noexcept nogil
    cdef int lay_out(self, uint64_t most) noexcept nogil
    cdef bint needs_memory(self, uint64_t number) noexcept nogil
    cdef bint in_scratch(self, Leaf* leaf) noexcept nogil
    cdef void release_blocks(self) noexcept nogil

cdef int place(
    void* landing, char* meta, uint64_t meta_size, uint64_t nbytes, Bundle* views,
    uint64_t most_kept, Cursor* cursor
) noexcept nogil
