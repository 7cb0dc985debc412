# What compiled code needs of HIP. The constants have the vendor's names, without the hip prefix.

from pinwire._devices.engine cimport Event, Outcome

cdef enum:
    ERROR_NOT_READY = 600
    ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
    EVENT_DISABLE_TIMING = 2
    STREAM_CAPTURE_MODE_RELAXED = 2
    POINTER_ATTRIBUTE_IS_MANAGED = 8
    POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9

# The fields are in the order of `CALLS` in streams.py.
cdef struct Calls:
    int (*hipGetLastError)() noexcept nogil
    int (*hipGetDevice)(int*) noexcept nogil
    int (*hipSetDevice)(int) noexcept nogil
    int (*hipThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*hipDeviceSynchronize)() noexcept nogil
    int (*hipStreamIsCapturing)(void*, int*) noexcept nogil
    int (*hipStreamWaitEvent)(void*, void*, unsigned) noexcept nogil
    int (*hipEventCreateWithFlags)(void**, unsigned) noexcept nogil
    int (*hipEventRecord)(void*, void*) noexcept nogil
    int (*hipEventQuery)(void*) noexcept nogil
    int (*hipEventSynchronize)(void*) noexcept nogil
    int (*hipEventDestroy)(void*) noexcept nogil
    int (*hipFree)(void*) noexcept nogil
    int (*hipPointerGetAttribute)(void*, int, void*) noexcept nogil
    int (*hipMemGetAddressRange)(char**, size_t*, void*) noexcept nogil

# An allocation from hipMallocManaged.
cdef struct Managed:
    char* base
    size_t length
    int ordinal  # of the device that was current when it was made

# The settings that a thread had before it entered a device.
cdef struct Saved:
    int ordinal
    int mode

cdef class HipEvent(Event):
    cdef int ordinal
    cdef void* handle

    cdef Outcome query(self, bint* complete) noexcept nogil

cdef class Fence:
    cdef int ordinal
    cdef void* stream  # NULL while this process has no HIP on the device

    cpdef void arm(self, int ordinal, size_t stream)
    cdef Outcome acquire(self) noexcept nogil

cdef bint describe_managed(char* addr, Managed* found) noexcept nogil
