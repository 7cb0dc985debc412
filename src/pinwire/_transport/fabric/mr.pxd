from pinwire._memory.array.layout cimport Piece
from pinwire._transport.fabric.domain cimport FabricDomain
from pinwire._transport.fabric.ofi cimport MrRequest, fid_mr
from pinwire._transport.mr_set cimport MrSet, Registered

cdef class MrAttributes:
    cdef MrRequest request

cdef class FabricMr:
    cdef FabricDomain domain
    cdef fid_mr* region
    cdef Registered entry
    cdef object undo
    cdef object budget  # None for device memory, which `ulimit -l` does not count

cdef class Registrar:
    cdef FabricDomain domain
    cdef dict caches
    cdef object most_idle

    cdef object acquire(self, int device, bint for_peer, object span)
    cdef MrSet hold(self, Piece* pieces, size_t count, bint for_peer)
