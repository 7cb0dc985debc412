from libc.stdint cimport uint32_t, uint64_t
from pinwire._memory.host.arenas cimport Cell
from pinwire._memory.host.heap cimport SizeClass

cdef class Holder:
    cdef Cell* cell
    cdef uint32_t generation

cdef Holder hold(SizeClass* size_class, uint64_t size)
cdef int check_room(uint64_t size) except -1
