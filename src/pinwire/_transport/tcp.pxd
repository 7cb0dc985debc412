from pinwire._transport.link cimport ZeroCopyOps
from pinwire._transport.stream.base cimport StreamLink

cdef enum:
    MIN_ROOM = 64 << 10  # the least that a writable socket is given

cdef class SocketLink(StreamLink):
    cdef unsigned int awaits_call  # the handler thread is to be signalled at the next call

cdef class SocketZeroCopy(ZeroCopyOps):
    cdef void* link  # the owning SocketLink; a counted reference would make a cycle
