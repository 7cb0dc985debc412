from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef enum:
    MAX_READ_PER_PASS = 384 << 10  # bytes; more than a full lane holds

cdef bint read_messages(Channel channel, Op* goal, bint for_receives) noexcept nogil
