from libc.stdint cimport int64_t, uint32_t, uint64_t
from pinwire._memory.host.arenas cimport Cell
from pinwire._memory.host.heap cimport Shelf

cdef class Holder:
    cdef Cell* cell
    cdef uint32_t generation

cdef Holder hold(Shelf* shelf, uint64_t size)
cdef int check_room(uint64_t size) except -1

cdef int give_pages(Cell* cell) except -1
cdef int check_rest(uint64_t size, uint64_t taken) except -1
