from pinwire._memory.array.layout cimport Piece
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op
from pinwire._protocol.progress.worker cimport Worker

cdef extern from "Python.h" nogil:
    int PyGILState_Check()
    unsigned long PyThread_get_thread_ident()

cdef class Relay:
    cdef Op receive, send
    cdef Piece piece
    cdef Channel source, target
    cdef Worker worker
    cdef object buffer
    cdef unsigned long owner
    cdef readonly int left, error, hooks, hooks_with_gil, hooks_in_owner
