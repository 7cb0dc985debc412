from pinwire._protocol.channel cimport Channel
from pinwire._protocol.rndv.method cimport RndvTransfer

cdef int choose(Channel channel, RndvTransfer* transfer) noexcept nogil
