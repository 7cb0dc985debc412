from pinwire._protocol.wire cimport Note
from pinwire._protocol.channel cimport Channel, Op

# How much a pass does.
cdef enum:
    POSTED_ONLY  # no large copy, and no reading on once nothing is pending
    LIGHT        # no large copy: the GIL may be held
    HEAVY

cdef void pump(Channel channel, Op* goal, int effort) noexcept nogil
cdef void publish(Channel channel) noexcept nogil
cdef void hand_over(Channel channel) noexcept nogil
cdef int send_error(Channel channel, unsigned int fate) noexcept nogil
cdef void end_channel(Channel channel, int error) noexcept nogil

cdef bint read_on(Channel channel, Op* goal, int effort) noexcept nogil
cdef void read_control(Channel channel) noexcept nogil
cdef void on_note(Channel channel, Note* note) noexcept nogil
cdef void move_payloads(Channel channel, int effort) noexcept nogil
