from pinwire._transport.stream.base cimport StreamLink

cdef class SocketLink(StreamLink):
    pass
