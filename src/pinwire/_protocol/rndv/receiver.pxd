from pinwire._protocol.channel cimport Channel
from pinwire._protocol.wire cimport ControlFrame

cdef enum:
    MAX_PIPELINED = 32  # the most remote streams that are requested at once
    # The next is asked for only when fewer bytes than this are still to come. Once a remote
    # stream has been asked for, withdrawing its receive costs memory for the whole payload.
    MAX_PIPELINED_BYTES = 16 << 20
    MAX_TRANSFERS = 48  # the most transfers at once, including those that overtake
    MAX_SEARCHED = 64   # the most waiting receives examined to find one that may start

cdef bint take_light_steps(Channel channel) noexcept nogil
cdef void take_copy_steps(Channel channel) noexcept nogil
cdef void read_stream(Channel channel, int chunks) noexcept nogil
cdef void on_pushed(Channel channel, ControlFrame* control) noexcept nogil
