from libc.stdint cimport uint32_t

cdef uint32_t waiters  # threads that wait for memory which a pending operation may hold
cdef uint32_t parent   # the pid of a parent whose death runs the hooks, or 0

cdef void call() noexcept nogil
cdef void tick() noexcept nogil
cdef bint is_wanted() noexcept nogil

cdef extern from "Python.h" nogil:
    int Py_IsInitialized()
