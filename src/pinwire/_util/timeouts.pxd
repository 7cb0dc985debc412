from libc.stdint cimport int64_t

cdef int64_t read_span(object timeout) except -1
