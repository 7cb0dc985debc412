from pinwire._protocol.rndv.method cimport Method

cdef class LocalCopy(Method):
    pass
