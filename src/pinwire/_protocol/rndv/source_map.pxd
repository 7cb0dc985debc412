# A source map says where each extent of a payload lies in the sender. It ends the header of an
# RTS, and holds a MapHeader, the DeviceAllocation records, the row index, and then each Extent
# followed by its axes.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._devices.engine cimport MAX_HANDLE_BYTES
from pinwire._memory.host.imported cimport Bundle
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport DeviceId
from pinwire._memory.array.layout cimport Piece

# Extent.reach: how the receiver can access the extent, other than by streaming.
cdef enum:
    STREAMED
    PRIVATE   # by CMA, at `address`
    LOANED    # at the offset `address` in the loan number `source`
    MAPPABLE  # at the offset `address` in the allocation of the record number `source`, and
              # perhaps in the next records too, if those are the next chunks of its segment
    STAGED    # through the staging buffer of the record number `source`
    MIXED

cdef enum:
    UNSHARED = 255  # as a `handle_size`: the allocation cannot be mapped

cdef struct MapHeader:
    uint32_t records
    uint32_t extents
    uint64_t index_length

# One allocation of device memory.
cdef struct DeviceAllocation:
    DeviceId device_id
    uint64_t base
    uint64_t length
    uint64_t generation
    uint32_t handle_size  # 0 if a descriptor serves instead; `handle` is then a `Chunk`
    uint32_t is_staging
    char handle[<int>MAX_HANDLE_BYTES]

cdef struct Extent:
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
    DeviceAllocation* records  # sorted by device and address, with the staging buffers last
    uint64_t record_count
    Piece* loans               # NULL, or for each piece the shared memory that holds it
    bint for_cma               # host pieces are PRIVATE
    int64_t* index
    uint64_t index_length
    int64_t highest            # the highest row in the index; `write` fills it in

# A source map that has been read and checked. It points into the header.
cdef struct SourceMap:
    DeviceAllocation* records
    Piece* pieces  # NULL if there is no source map
    Extent** extents
    uint32_t* spans  # for each extent on a device, the number of records that it lies in
    uint32_t record_count
    int reach

cdef bint write(Buffer* header, Piece* pieces, uint64_t count, Sources* sources) noexcept nogil
cdef int read(
    SourceMap* peer_map, char* data, uint64_t size, uint64_t nbytes, Bundle* loans, Buffer* memory
) noexcept nogil
cdef DeviceAllocation* record_in(char* data, uint64_t number) noexcept nogil
