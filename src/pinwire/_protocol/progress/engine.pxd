from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

# How much a pass does.
cdef enum:
    POSTED_ONLY  # no large copy, and reading stops once nothing is pending
    LIGHT        # no large copy: the GIL may be held
    HEAVY

cdef enum:
    MIN_USER_STREAK = 256
    CALL_POLL_INTERVAL = 2000000  # in ns

cdef void progress(Channel channel, Op* goal, int effort) noexcept nogil
cdef void flush(Channel channel) noexcept nogil
cdef void leave_to_async(Channel channel) noexcept nogil
cdef int send_error(Channel channel, unsigned int peer_state) noexcept nogil
cdef void end_channel(Channel channel, int error) noexcept nogil
