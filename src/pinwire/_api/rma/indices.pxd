from libc.stdint cimport int64_t
from pinwire._memory.rows cimport Choice

cdef class Rows:
    cdef Choice choice
    cdef object index  # owns `choice.index`

cdef Rows read_rows(object value, int64_t length, str name, bint distinct)
cdef Rows first_rows(int64_t count)

cdef Rows read_slice(object value, int64_t length, str name)
cdef object read_index(object value, str name)
cdef int refuse_twins(Rows rows, int64_t length, str name) except -1
