from pinwire._protocol.rndv.tuner cimport Tuner

cdef class BareTuner:
    cdef Tuner tuner
