from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op
from pinwire._transport.link cimport Link

cdef class PythonLink(Link):
    cdef object half
    cdef char frame[65536]

cdef class BareRequest:
    cdef Op op
    cdef Piece piece
    cdef readonly object array

cdef class BareChannel(Channel):
    cdef list requests
