from libc.stdint cimport uint32_t, uint64_t

from pinwire._devices.engine cimport Engine, Outcome, Rows
from pinwire._devices.neuron.driver cimport Driver

cdef class NeuronEngine(Engine):
    cdef Driver driver

    cdef Outcome copy(self, Rows* rows, int direction) noexcept nogil
    cdef Outcome finish(self) noexcept nogil
    cdef Outcome export_descriptor(self, uint64_t base, uint64_t length, int* fd) noexcept nogil
    cdef bint is_current(self, uint64_t base, uint64_t generation) noexcept nogil
    cdef Outcome open(
        self, char* handle, uint32_t handle_size, int fd, uint64_t length, char** base
    ) noexcept nogil
