from libc.stdint cimport uint64_t
from pinwire._memory.array.layout cimport Piece
from pinwire._transport.fabric.domain cimport Domain
from pinwire._transport.fabric.ofi cimport MrRequest, fid_mr
from pinwire._transport.mr_set cimport Holding, Reach, Registered

cdef class Request:
    cdef MrRequest request

cdef class Registration:
    cdef Domain domain
    cdef fid_mr* region
    cdef Registered entry
    cdef object undo

cdef class Registrar:
    cdef Domain domain
    cdef dict caches
    cdef object most_idle

    cdef Holding hold(self, Piece* pieces, size_t count, bint shown)

cdef Holding list_entries(Holding holding)
