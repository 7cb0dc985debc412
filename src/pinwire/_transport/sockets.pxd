from pinwire._transport.streams cimport StreamLink

cdef class SocketLink(StreamLink):
    pass
