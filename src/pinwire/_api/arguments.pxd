from libc.stdint cimport INT64_MAX, int64_t
from pinwire._protocol.match_queue cimport Selector, Tag

cdef int read_tag(Tag* tag, object value, str name) except -1
cdef int read_masked(Selector* selector, object tag, object mask) except -1
cdef object tag_to_int(Tag tag)
cdef int64_t read_timeout(object timeout) except -1
cdef int64_t read_poll_deadline(object timeout) except -1


# These are inline so that the default arguments cost no function call.

cdef inline int read_selector(Selector* selector, object tag, object mask) except -1:
    if tag is not None or mask is not None:
        return read_masked(selector, tag, mask)
    selector.tag.low = selector.tag.high = selector.mask.low = selector.mask.high = 0
    return 0


cdef inline int64_t read_deadline(object timeout) except -1:
    # Returns nanoseconds on the monotonic clock, or 0 for a timeout of 0.
    return INT64_MAX if timeout is None else read_timeout(timeout)
