from libc.stdint cimport uint64_t
from pinwire._codec.scatter_plan cimport Landing
from pinwire._codec.packed cimport Parcel
from pinwire._codec.header cimport Leaf
from pinwire._memory.array.layout cimport Piece

cdef class Rebuild:
    cdef list values, arrays
    cdef bytes steps
    cdef Py_ssize_t next_value, next_step, step_count
    cdef object pickled  # an iterator over the stream's values, or None
    cdef object missing  # the error for the first part that could not be made
    cdef bint has_instances

    cdef int unpickle(self, Landing landing) except -1
    cdef object instance(self, dict known, int depth)
    cdef int fail(self, object name, str problem, object cause) except -1
    cdef object node(self, int depth)
    cdef object container(self, int step, int depth)
    cdef object rare(self, int step, int depth)
    cdef object take(self, object kind)

cdef object unpack(Landing landing, Parcel target, bint may_pickle, list kept)

cdef object build_leaf(Landing landing, uint64_t number, list kept)
cdef object build_array(Landing landing, uint64_t number, list kept)
cdef object build_view(Landing landing, Leaf* leaf, object dtype)
cdef object build_bytes(Landing landing, uint64_t number, list kept)
cdef int read_piece(Piece* piece, char* flat) except -1
