from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from pinwire._util.buffer cimport Buffer

# An item is a `ItemPrefix`, one value, and then the parts: what was too large to copy twice.
cdef struct ItemPrefix:
    uint64_t parts_start
    uint64_t largest_part

# A value is one of these bytes, and then what its comment says. Numbers take eight bytes.
cdef enum:
    NONE
    FALSE
    TRUE
    INT      # the number
    FLOAT    # the number
    STR      # the size, and the UTF-8
    BYTES    # a payload
    TUPLE    # the length, and the values
    LIST     # the length, and the values
    DICT     # the length, and each key and value
    ARRAY    # NumPy's type number, whether in Fortran order, ndim, the lengths, and a payload
    PICKLED  # a LIST of arrays, the offset of the pickles among the parts, and the size of each

# A payload is its size, and then its bytes if there are at most MAX_INLINE, or else its offset
# among the parts.
cdef enum:
    MAX_INLINE = 2048
    ALIGNMENT = 64
    # Larger structures are pickled, so that little work is ever thrown away.
    MAX_OBJECTS = 96
    MAX_VALUES = 1024

cdef class Encoded:
    cdef Buffer head
    cdef list parts
    cdef uint64_t parts_size
    cdef uint64_t largest_part
    cdef bint is_raw  # the bytes of `send_bytes`, with no prefix
    cdef int values
    cdef int objects
    cdef PyObject* seen[<int>MAX_OBJECTS]

    cdef uint64_t size(self) noexcept
    cdef int write(self, char* target) except -1

cdef Encoded encode(object value, object loans)
cdef Encoded raw(object data)
cdef int copy(char* target, const char* source, uint64_t size) except -1


cdef inline uint64_t aligned(uint64_t size) noexcept nogil:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
