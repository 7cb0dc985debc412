from pinwire._protocol.channel cimport Channel

cdef extern from "Python.h" nogil:
    int Py_IsInitialized()

cdef int strike(Channel channel) except -1
cdef list enrolled()
cdef void send_for(Channel channel) noexcept nogil
cdef int enrol(Channel channel) except -1

cdef void* run(void* channel) noexcept nogil
