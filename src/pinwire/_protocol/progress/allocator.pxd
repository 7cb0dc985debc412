from libc.stdint cimport uint64_t
from pinwire._protocol.channel cimport Channel
from pinwire._protocol.op cimport Op

cdef extern from "Python.h" nogil:
    int Py_IsInitialized()

cdef int unregister(Channel channel) except -1
cdef list registered()
cdef void start_for(Channel channel) noexcept nogil
cdef int register(Channel channel) except -1
cdef Op* look(Channel channel) noexcept nogil
cdef bint look_again(Channel channel, uint64_t posted_as, uint64_t message_order) noexcept nogil
cdef void leave(Channel channel) noexcept nogil
cdef void resume(Channel channel, Op* op, bint has_memory) noexcept nogil
cdef void end_allocating(Channel channel) noexcept nogil
