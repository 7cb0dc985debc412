from libc.stdint cimport int64_t
from pinwire._protocol.tags cimport Selector, Tag

cdef int read_tag(Tag* tag, object value, str name) except -1
cdef int read_selector(Selector* selector, object tag, object mask) except -1
cdef object tag_to_int(Tag tag)
cdef int64_t read_deadline(object timeout) except -1
