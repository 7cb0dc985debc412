from pinwire._queue.fifo cimport Fifo

cdef class BaseQueue:
    cdef public Fifo _fifo

cdef class BaseConnection:
    cdef readonly Fifo _incoming
    cdef readonly Fifo _outgoing
    cdef readonly object _socket
    cdef readonly int _peer
