from libc.stdint cimport uint64_t
from pinwire._protocol.match_queue cimport Tag

cdef class Status:
    cdef Tag raw_tag
    cdef int raw_path
    cdef readonly uint64_t nbytes
    """The size of the data. A structure adds its encoded plain values."""
    cdef readonly object value
    """For a receive, the message, with the targets in the places of its arrays."""

cdef Status new_status(Tag tag, int path, uint64_t nbytes, object value)
