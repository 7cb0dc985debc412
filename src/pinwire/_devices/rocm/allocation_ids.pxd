from libc.stdint cimport uint64_t

from pinwire._devices.rocm.calls cimport IpcHandle

cdef enum:
    BUCKET_BITS = 14

cdef struct Watched:
    Watched* next
    uint64_t base
    uint64_t generation
    bint exported
    IpcHandle handle

cpdef bint is_current(uint64_t base, uint64_t generation) noexcept nogil
