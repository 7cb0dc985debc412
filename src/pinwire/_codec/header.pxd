# The table that comes before a payload: what the receiver needs to place it without the GIL.
#
# A bare array is one Form. A structure is a Contents, and then an Entry and a Form for each
# array; its payload is the skeleton and then the arrays. A Form is followed by its shape and,
# if its code is 0, by the item size and the dtype's text, padded to 8 bytes. The Home of
# a device array comes last.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from pinwire._codec.key_hash cimport KeyHash
from pinwire._util.buffer cimport Buffer
from pinwire._memory.device.copiers cimport DeviceId
from pinwire._memory.inspection cimport NUMPY, RAW, TORCH, View

cdef enum:
    STRUCTURE = 255  # in place of a kind
    MAX_ITEMS = 16000000
    MAX_DEPTH = 200

# Whether a target must have an array for an entry.
cdef enum:
    REQUIRED
    OPTIONAL  # bytes and scalars, which may as well be plain values
    UNPLACED  # in a key or a pickled object

# Form.flags
cdef enum:
    LENT = 1  # its bytes are the next of the message's views, and not in the payload
    ON_DEVICE = 2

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
    KeyHash place
    uint32_t source  # the entry that carries the bytes: itself, or an earlier one
    uint32_t role

# One array of a table that has been read and checked.
cdef struct ArrayInfo:
    ArrayEntry entry
    ArrayHeader* array_header
    int64_t* shape
    char* text
    DeviceId* home  # NULL for a host array
    int64_t itemsize
    uint64_t nbytes
    int64_t partner  # its match in the other table, or -1
    int64_t filled_from
    int64_t view     # its number among the views, or -1

cdef struct ArrayTable:
    Buffer memory
    ArrayInfo* leaves
    uint32_t count
    uint32_t views
    bint has_homes
    bint is_structure
    uint64_t skeleton_size
    uint64_t nbytes

cdef int write_form(Buffer* header, View* view) except -1
cdef int read_table(ArrayTable* table, char* header, uint64_t size) noexcept nogil
cdef bint agree(ArrayInfo* message, ArrayInfo* target, bint partial) noexcept nogil
cdef object dtype_of(ArrayInfo* leaf)
cdef tuple shape_of(ArrayInfo* leaf)
cdef char* read_array_header(ArrayInfo* leaf, char* position, char* end) noexcept nogil


cdef inline bint can_be_view(int kind) noexcept nogil:
    return kind == NUMPY or kind == TORCH or kind == RAW
