from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp
from pinwire._codec.key_hash cimport KeyHash
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Axis, Piece
from pinwire._memory.inspection cimport View

# An array of a target that is received into a temporary buffer first; see staging.py.
cdef struct Staged:
    Piece array
    char* stand_in
    uint32_t number

cdef class Packed:
    cdef set to_stage      # the entries that are to be staged, or None
    cdef dict gapped       # the staged entries whose dtype has gaps, with their arrays
    cdef Buffer staged
    cdef list stand_ins
    cdef object host_copies  # see host_copies.py; None unless a tensor needs one
    cdef Buffer header
    cdef Buffer pieces
    cdef Buffer lent       # the pieces that are sent as zero-copy views
    cdef uint32_t count
    cdef uint64_t nbytes, viewed
    cdef uint64_t structure  # a serial number, unique to each structure that is packed
    cdef bint is_target, on_device
    cdef bint is_template  # it belongs to a Template, which needs a message's arrays too
    cdef bint has_objects  # the target has non-array objects, which the message may hold pickled
    cdef object first      # keeps a bare array's memory, or a structure's skeleton, alive
    cdef object root       # the target itself, if it is a bare array
    cdef list holders, arrays, tensors
    cdef bint may_attach   # descriptors can travel with the message
    cdef list attachments  # see values/attachments.py; None if there are none
    cdef Buffer descriptors
    cdef dict seen
    cdef Buffer offsets

    cdef object inspect(self, object value, View* view, uint32_t number, uint64_t structure)
    cdef bint add_bare(self, object value) except -1
    cdef int begin_structure(self) except -1
    cdef long add_entry(self, object value, KeyHash key_hash, int role, bint may_tie) except -2
    cdef int end_structure(self, bytes skeleton) except -1
    cdef int copy_from(self, Packed original) except -1
    cdef void clear(self) noexcept

    cdef int mark_staged(self, uint32_t number) except -1
    cdef Piece* add_piece(self) except NULL
    cdef int add_target(self, object value, View* view, uint32_t number) except -1
    cdef int check_target(self, object value, View* view, uint32_t number) except -1
    cdef uint32_t find_source(self, Piece* piece, size_t header_at) except? 0

cdef uint64_t next_structure() noexcept


cdef inline bint is_same_view(Piece* one, Piece* other) noexcept:
    # Whether two arrays of one dtype and shape have the same items in memory.
    if one.base != other.base or one.run != other.run or one.ndim != other.ndim:
        return False
    return not (one.ndim and memcmp(one.axes, other.axes, one.ndim * sizeof(Axis)))
