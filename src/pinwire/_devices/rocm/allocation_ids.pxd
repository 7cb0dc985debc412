from libc.stdint cimport uint64_t

from pinwire._devices.rocm.calls cimport IpcHandle, amd_register_deallocation_callback

cdef enum:
    BUCKET_BITS = 14

cdef struct Watched:
    Watched* next
    uint64_t base
    uint64_t generation
    bint exported
    IpcHandle handle

cpdef bint is_current(uint64_t base, uint64_t generation) noexcept nogil

cdef Watched** link_to(uint64_t base) noexcept nogil
cdef int add(Watched** link, uint64_t base, amd_register_deallocation_callback ask) noexcept nogil
cdef void on_free(void* base, void* data) noexcept nogil
