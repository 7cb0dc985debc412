from libc.stdint cimport uint32_t, uint64_t
from pinwire._codec.places cimport Place
from pinwire._memory.buffers cimport Buffer
from pinwire._memory.layout cimport Piece
from pinwire._memory.views cimport View

cdef class Parcel:
    cdef Buffer meta
    cdef Buffer pieces
    cdef Buffer lent       # the pieces that go as views
    cdef uint32_t count
    cdef uint64_t nbytes, viewed
    cdef uint64_t structure  # a number that no other has had
    cdef bint is_target, on_device
    cdef object first      # what keeps a bare array's memory, or a skeleton, in place
    cdef object root       # a bare target
    cdef list holders, arrays, tensors
    cdef dict seen
    cdef Buffer offsets

    cdef bint add_bare(self, object value) except -1
    cdef int begin_structure(self) except -1
    cdef long add_entry(self, object value, Place place, int role) except -2
    cdef int end_structure(self, bytes skeleton) except -1
    cdef void clear(self) noexcept

    cdef Piece* add_piece(self) except NULL
    cdef int check_target(self, object value, View* view) except -1
    cdef uint32_t find_source(self, Piece* piece, size_t form_at) except? 0
