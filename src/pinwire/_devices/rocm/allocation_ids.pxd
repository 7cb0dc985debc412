from libc.stdint cimport uint64_t

from pinwire._devices.engine cimport Locator
from pinwire._devices.rocm.calls cimport IpcHandle
from pinwire._devices.table cimport RangeEntry

cdef struct Watched:
    RangeEntry entry  # comes first, so that a RangeEntry* can be cast to this
    bint exported
    IpcHandle handle

cdef class RocmLocator(Locator):
    cdef uint64_t generation_at(self, uint64_t addr) noexcept nogil

cpdef bint is_current(uint64_t base, uint64_t generation) noexcept nogil
cdef RangeEntry entry_at(uint64_t addr) noexcept nogil
cdef void add_mapping(char* base, uint64_t length) noexcept nogil
cdef void on_free(void* base, void* data) noexcept nogil
