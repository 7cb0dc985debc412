from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport Transfer

cdef int choose(Channel channel, Transfer* transfer) noexcept nogil
