from libc.stdint cimport int64_t
from pinwire._linux.atomics cimport Mutex
from pinwire._transport.fabric.stream cimport FabricStream
from pinwire._transport.fabric.mr cimport Registrar
from pinwire._transport.link cimport RdmaOps
from pinwire._transport.stream.base cimport StreamLink

cdef enum:
    # A contiguous run below these sizes is faster to stream than to read by RDMA.
    MIN_READ_BY_HARDWARE = 2 << 10
    MIN_READ_BY_SOFTWARE = 32 << 10

cdef class FabricLink(StreamLink):
    cdef FabricStream byte_stream
    cdef Registrar registrar
    cdef Mutex* mutex  # the domain's mutex
    cdef bint async_armed
    cdef bint wants_room
    cdef int sleepers
    cdef bint slept  # a sleeper or the progress thread woke, so every descriptor must be checked

    cdef bint is_awaited(self) noexcept nogil

cdef class FabricRdma(RdmaOps):
    cdef FabricStream byte_stream
    cdef Registrar registrar
    cdef Mutex* mutex  # the domain's mutex

    cdef bint is_current(self, int64_t epoch) noexcept nogil
