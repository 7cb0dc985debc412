from pinwire._protocol.rndv.method cimport Method

cdef class MappedCopy(Method):
    pass
