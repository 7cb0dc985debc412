from pinwire._protocol.channel cimport Channel, Op

cdef enum:
    MAX_READ_PER_PASS = 384 << 10  # in one pass: more than a full lane

cdef bint read_messages(Channel channel, Op* goal, bint for_receives) noexcept nogil
