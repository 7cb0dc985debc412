from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Envelope, Op

# How many unanswered RTS frames of one tag a remote link leaves out, and for how many bytes.
cdef enum:
    MAX_UNANSWERED = 256
    MAX_UNANSWERED_BYTES = 64 << 20

cdef void withdraw_earlier(Channel channel, Op* op) noexcept nogil
cdef void drop_earlier(Channel channel, Envelope* envelope) noexcept nogil
cdef void fetch_all(Channel channel) noexcept nogil
