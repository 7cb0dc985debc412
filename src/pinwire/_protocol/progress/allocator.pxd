from pinwire._protocol.channel cimport Channel

cdef extern from "Python.h" nogil:
    int Py_IsInitialized()

cdef int unregister(Channel channel) except -1
cdef list registered()
cdef void start_for(Channel channel) noexcept nogil
cdef int register(Channel channel) except -1
