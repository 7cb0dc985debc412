from libc.stdint cimport uint64_t

from pinwire._devices.engine cimport Locator
from pinwire._devices.rocm.calls cimport IpcHandle

cdef enum:
    BUCKET_BITS = 14

cdef struct Watched:
    Watched* next
    uint64_t base
    uint64_t generation
    bint exported
    IpcHandle handle

cdef class RocmLocator(Locator):
    cdef uint64_t generation_at(self, uint64_t addr) noexcept nogil

cpdef bint is_current(uint64_t base, uint64_t generation) noexcept nogil
