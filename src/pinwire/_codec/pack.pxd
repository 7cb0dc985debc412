from pinwire._codec.packed cimport Packed
from pinwire._codec.key_hash cimport KeyHash
from pinwire._codec.header cimport MAX_DEPTH
from pinwire._util.buffer cimport Buffer

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL

cdef class Walk:
    cdef Packed packed
    cdef bint may_pickle
    cdef object root  # set to None once its items have been counted
    cdef list values
    cdef Buffer steps
    cdef Py_ssize_t items
    cdef int depth
    cdef void* parents[<int>MAX_DEPTH]
    cdef list keys    # the path to an error, filled in innermost first as the error unwinds
    cdef list trail   # the path to the current value, kept only while collecting `names`
    cdef dict names
    cdef list pickled  # the values for the pickle stream, or None
    cdef list arrays   # the arrays by entry number, kept only if pickling is allowed
    cdef set objects   # the types that have been found to need pickling
    cdef tuple failure

    cdef int step(self, int step) except -1
    cdef int record(self, int step, object value) except -1
    cdef bint visit_plain(self, object value) except -1
    cdef int visit(self, object value, KeyHash key_hash, int role) except -1
    cdef int enter(self, object value) except -1
    cdef int visit_class(
        self, int step, object registration, object value, KeyHash key_hash, int role
    ) except -1
    cdef bint pickle_whole(self, object items, Py_ssize_t count_at) except -1
    cdef bint is_object(self, object value) except -1
    cdef int visit_attachment(self, object attachment, KeyHash key_hash) except -1
    cdef int visit_object(self, object value, KeyHash key_hash) except -1
    cdef int pickle(self, object value) except -1
    cdef int visit_key(self, object key, KeyHash parent) except -1
    cdef int visit_child(self, object key, object value, KeyHash parent, int role) except -1
    cdef int visit_container(self, object value, KeyHash key_hash, int role) except -1
    cdef int visit_leaf(self, object value, KeyHash key_hash, int role) except -1

cdef int pack(Packed packed, object value, bint may_pickle, str name) except -1
cdef int pack_target(Packed packed, object target, bint may_pickle) except -1
cdef dict paths_by_hash(object value, str root)
