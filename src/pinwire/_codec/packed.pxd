from libc.stdint cimport uint32_t, uint64_t
from pinwire._codec.key_hash cimport KeyHash
from pinwire._util.buffer cimport Buffer
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.inspection cimport View

# An array of a target whose bytes land in a stand-in first; see staging.py.
cdef struct Staged:
    Piece array
    char* stand_in
    uint32_t number

cdef class Packed:
    cdef set doubtful      # the entries that are to be staged, or None
    cdef dict gapped       # those of them whose dtype has gaps, with their arrays
    cdef Buffer staged
    cdef list stand_ins
    cdef Buffer header
    cdef Buffer pieces
    cdef Buffer lent       # the pieces that go as views
    cdef uint32_t count
    cdef uint64_t nbytes, viewed
    cdef uint64_t structure  # a number that no other has had
    cdef bint is_target, on_device
    cdef bint has_objects  # a target, where the message may have pickled values
    cdef object first      # what keeps a bare array's memory, or a skeleton, in place
    cdef object root       # a bare target
    cdef list holders, arrays, tensors
    cdef dict seen
    cdef Buffer offsets

    cdef bint add_bare(self, object value) except -1
    cdef int begin_structure(self) except -1
    cdef long add_entry(self, object value, KeyHash place, int role, bint may_tie) except -2
    cdef int end_structure(self, bytes skeleton) except -1
    cdef void clear(self) noexcept

    cdef int doubt(self, uint32_t number) except -1
    cdef Piece* add_piece(self) except NULL
    cdef int check_target(self, object value, View* view, uint32_t number) except -1
    cdef uint32_t find_source(self, Piece* piece, size_t form_at) except? 0
