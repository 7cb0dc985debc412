# A chart says where each stretch of a payload lies in the sender. It ends an offer's table: a
# Legend, the records, the index, and then each Stretch followed by its axes.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._devices.engine cimport MOST_HANDLE_BYTES
from pinwire._memory.host.imported cimport Bundle
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport Home
from pinwire._memory.array.layout cimport Piece

# Stretch.reach: how the receiver can get at it, besides by streaming.
cdef enum:
    STREAMED
    PRIVATE   # by CMA, at `address`
    LOANED    # at the offset `address` in the loan number `source`
    MAPPABLE  # at the offset `address` in the allocation of the record number `source`
    STAGED    # through the staging buffer of the record number `source`
    MIXED

cdef enum:
    UNSHARED = 255  # in place of a handle's size

cdef struct Legend:
    uint32_t records
    uint32_t stretches
    uint64_t index_length

# One allocation of device memory.
cdef struct Record:
    Home home
    uint64_t base
    uint64_t length
    uint64_t generation
    uint32_t handle_size  # 0 if a descriptor serves instead
    uint32_t is_staging
    char handle[<int>MOST_HANDLE_BYTES]

cdef struct Stretch:
    uint8_t reach
    uint8_t ndim
    uint8_t indexed  # 1 + the axis that the index selects along, or 0
    uint8_t unused
    uint32_t source
    uint64_t address
    uint64_t run
    uint64_t nbytes

# What the sender knows of its pieces.
cdef struct Sources:
    Record* records  # by device and address, and then the staging buffers
    uint64_t record_count
    Piece* loans     # NULL, or for each piece the shared memory that holds it
    bint for_cma     # host pieces are PRIVATE
    int64_t* index
    uint64_t index_length
    int64_t highest  # in the index; `write` fills it in

# A chart that has been read and checked. It points into the table.
cdef struct Chart:
    Record* records
    Piece* pieces  # NULL if there is no chart
    Stretch** stretches
    int reach

cdef bint write(Buffer* meta, Piece* pieces, uint64_t count, Sources* sources) noexcept nogil
cdef int read(
    Chart* chart, char* data, uint64_t size, uint64_t nbytes, Bundle* loans, Buffer* memory
) noexcept nogil
cdef Record* record_in(char* data, uint64_t number) noexcept nogil

cdef int write_device_piece(Buffer* meta, Piece* piece, Sources* sources) noexcept nogil
cdef bint write_stretch(
    Buffer* meta, Piece* piece, int reach, uint64_t source, char* origin
) noexcept nogil
cdef bint write_unmapped(Buffer* meta, Piece* piece, Sources* sources) noexcept nogil
cdef int64_t find_record(Sources* sources, int device, char* place) noexcept nogil
cdef bint is_sound(
    Chart* chart, Legend* legend, Stretch* stretch, Piece* piece, int64_t highest, Bundle* loans
) noexcept nogil
cdef int64_t highest_of(int64_t* index, uint64_t length) noexcept nogil
cdef bint fits(Piece* piece, int64_t highest, char* first, uint64_t length) noexcept nogil
