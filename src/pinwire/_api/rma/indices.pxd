from libc.stdint cimport int64_t
from pinwire._memory.rows cimport RowSelection

cdef class RowIndex:
    cdef RowSelection selection
    cdef object index  # owns `selection.index`

cdef RowIndex read_rows(object value, int64_t length, str name, bint distinct)
cdef RowIndex first_rows(int64_t count)
