from libc.stdint cimport int64_t, uint64_t
from pinwire._coll.call cimport Signature
from pinwire._memory.array.layout cimport Piece
from pinwire._memory.inspection cimport View
from pinwire._util.buffer cimport Buffer
from pinwire._util.splitmix cimport advance, scramble

# What a call does with an array.
cdef enum:
    READ = 1
    WRITTEN = 2

cdef enum:
    NO_OP = -1  # the call only copies

cdef struct Operand:
    int use
    int type       # of its elements in a reduction, which is that of its stand-in if it has one
    bint is_staged

cdef class StandIn:
    cdef Piece array
    cdef int use
    cdef bint may_overlap
    cdef object memory, dtype, gapped

    cdef int fill(self) except -1
    cdef int write_back(self, bint only_checks) except -1

cdef class Operands:
    cdef int count
    cdef int op
    cdef bint widens_halves, has_skipped_values
    cdef Buffer pieces, operands, signatures
    cdef object first, second  # keep the memory of the first two arrays alive
    cdef list holders          # and that of the rest
    cdef list tensors, stand_ins
    cdef object host_copies    # see host_copies.py; None unless a tensor needs one

    cdef int add_array(self, object value, int use, View* view, str name) except -1
    cdef int add_structure(self, object value, int use, Signature* whole, str name) except -1
    cdef int separate(self) except -1
    cdef int write_back(self) except -1
    cdef void clear(self) noexcept

    cdef bint add(self, object value, int use, View* view) except -1
    cdef object host_copy(self, object tensor, int number, int use)
    cdef int walk(self, object value, int use, Signature* whole, list keys) except -1
    cdef int choose_type(self, View* view, bytes text) except -1
    cdef StandIn stage(self, int number, object dtype, object wide)

cdef void set_shape(Signature* signature, int ndim, int64_t* shape) noexcept


cdef inline uint64_t mix(uint64_t hash, uint64_t word) noexcept nogil:
    return scramble(advance(hash ^ word))


cdef inline Piece* piece_at(Operands operands, int number) noexcept:
    return <Piece*>operands.pieces.data + number


cdef inline Operand* operand_at(Operands operands, int number) noexcept:
    return <Operand*>operands.operands.data + number


cdef inline Signature* signature_at(Operands operands, int number) noexcept:
    return <Signature*>operands.signatures.data + number
