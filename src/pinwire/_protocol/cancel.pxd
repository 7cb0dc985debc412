from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef void end_receive(Channel channel, Op* op, int error) noexcept nogil
cdef void end_posted(Channel channel, int error) noexcept nogil
cdef void give_back(Channel channel, Op* op) noexcept nogil
cdef void end_transfers(Channel channel, int error) noexcept nogil
