from libc.stdint cimport int64_t
from pinwire._protocol.channel cimport Channel

cdef enum:
    MIN_LINGER = 100000000  # ns that a close allows the peer to answer, whatever its timeout
    LINGER_STEP = 5000000   # ns between checks, since a TCP acknowledgement wakes no sleeper

cdef class Endpoint(Channel):
    cdef readonly str transport, peer_address
    cdef public str label
    cdef public bint is_awaited  # a poll or a probe has been made on it at some time
    cdef readonly bint may_pickle
    cdef unsigned long long max_message_bytes
    cdef readonly list hooks
    cdef public object service
    cdef dict exposures  # maps each slot to the Exposure of its open window, or to None
    cdef list free_windows
    cdef int closers  # callers that are closing it; see closing.py
    cdef bint shutting, released
    cdef bint delivered       # the peer is known to have all that was sent
    cdef unsigned int unsent  # the sends that were still pending when it was shut
    cdef bint told_of_loss
    cdef int64_t parted_at
    cdef int logged_paths
    cdef object __weakref__

    cdef int check(self) except -1
    cdef int reap(self) except -1
    cdef int allocate_device(self) except -1
    cdef int report(self, int path) except -1
    cdef object failure(self, int error)
    cdef bint part(self, int64_t timeout_ns) noexcept
    cdef bint stop_receiving(self) noexcept

cdef class Held:
    cdef list callbacks  # None if there are none

    cdef int retire(self) except -1

cdef int reap_all() except -1


cdef inline bint has_logged(Endpoint endpoint, int path) noexcept:
    return endpoint.logged_paths & 1 << path and not endpoint.counters.unreported
