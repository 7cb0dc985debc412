from pinwire._devices.engine cimport Event, Outcome

cdef enum:
    LEGACY = 1      # the default stream, as DLPack and the driver both number it
    PER_THREAD = 2

cdef class CudaEvent(Event):
    cdef void* context
    cdef void* handle

    cdef Outcome query(self, bint* complete) noexcept nogil

cdef Outcome query_stream(void* stream, bint* idle) noexcept nogil
cdef bint default_stream_is_idle() noexcept nogil
cdef Outcome record_on(void* stream, void* context, void** event) noexcept nogil
