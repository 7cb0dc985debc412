from libc.stdint cimport int64_t
from pinwire._linux.atomics cimport Mutex
from pinwire._transport.fabric.stream cimport FabricStream
from pinwire._transport.fabric.mr cimport Registrar
from pinwire._transport.stream.base cimport StreamLink

cdef enum:
    # Shorter runs are quicker streamed.
    MIN_READ_BY_HARDWARE = 2 << 10
    MIN_READ_BY_SOFTWARE = 32 << 10

cdef class FabricLink(StreamLink):
    cdef FabricStream byte_stream
    cdef Registrar registrar
    cdef Mutex* mutex  # the domain's
    cdef bint async_armed
    cdef bint wants_room
    cdef int sleepers
    cdef bint slept  # or the progress thread was called: any of the descriptors may be the cause

    cdef bint is_awaited(self) noexcept nogil
    cdef bint is_current(self, int64_t epoch) noexcept nogil
