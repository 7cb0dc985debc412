from pinwire._transport.tcp cimport SocketLink
from pinwire._transport.tls.session cimport Session

cdef class TlsLink(SocketLink):
    cdef Session session
