from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef bint write(Channel channel, Op* op) noexcept nogil
cdef bint on_frame(Channel channel) noexcept nogil
