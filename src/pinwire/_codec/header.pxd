# The header that precedes a payload. It holds what the receiver needs to place the payload without
# the GIL.
#
# The header of a bare array is one ArrayHeader. That of a structure is a Contents, and then an
# ArrayEntry and an ArrayHeader for each array; its payload is the skeleton and then the arrays. An
# ArrayHeader is followed by the shape and, if its dtype code is 0, by the item size and the dtype's
# text, padded to 8 bytes. For a device array, a DeviceId comes last.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._codec.key_hash cimport KeyHash
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport DeviceId
from pinwire._memory.inspection cimport NUMPY, RAW, TORCH, View

cdef enum:
    STRUCTURE = 255  # the `kind` of a Contents, which tells it from an ArrayHeader
    MAX_ITEMS = 16000000
    MAX_DEPTH = 200

# Values of ArrayEntry.role, which says whether a target must have an array for the entry.
cdef enum:
    REQUIRED
    OPTIONAL  # bytes and scalars, which may as well be plain values
    UNMATCHED  # never matched with a target, as for an array in a key or a pickled object

# Bits of ArrayHeader.flags.
cdef enum:
    LENT = 1  # the array is the message's next zero-copy view, and is not in the payload
    ON_DEVICE = 2
    WRITABLE = 4  # with LENT: the receiver may write to the view

cdef struct ArrayHeader:
    uint8_t kind
    uint8_t ndim
    uint8_t code
    uint8_t flags
    uint32_t text_size

cdef struct Contents:
    uint8_t kind
    uint8_t unused[3]
    uint32_t count
    uint64_t skeleton_size

cdef struct ArrayEntry:
    KeyHash key_hash
    uint32_t source  # the entry that carries the bytes: itself, or an earlier one
    uint32_t role

# One array of a header that has been parsed and validated.
cdef struct ArrayInfo:
    ArrayEntry entry
    ArrayHeader* array_header
    int64_t* shape
    char* text
    DeviceId* device_id  # NULL for a host array
    int64_t itemsize
    uint64_t nbytes
    int64_t partner  # the entry that it is paired with in the target or the message, or -1
    int64_t filled_from
    int64_t view     # its index among the message's zero-copy views, or -1

cdef struct ArrayTable:
    Buffer memory
    ArrayInfo* leaves
    uint32_t count
    uint32_t views
    bint has_device_arrays
    bint is_structure
    uint64_t skeleton_size
    uint64_t nbytes

cdef int write_array_header(Buffer* header, View* view) except -1
cdef int read_table(ArrayTable* table, char* header, uint64_t size) noexcept nogil
cdef bint agree(ArrayInfo* message, ArrayInfo* target, bint partial) noexcept nogil
cdef object dtype_of(ArrayInfo* leaf)
cdef tuple shape_of(ArrayInfo* leaf)
cdef char* read_array_header(ArrayInfo* leaf, char* position, char* end) noexcept nogil


cdef inline bint can_be_view(int kind) noexcept nogil:
    return kind == NUMPY or kind == TORCH or kind == RAW
