from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.fabric.ofi cimport Signals, fi_fabric_attr, fi_info, fid_fabric

cdef enum:
    OLDEST = 1 << 16 | 17
    WITH_DMABUF = 1 << 16 | 20  # also the newest API version that pinwire asks for

# The functions that libfabric exports, which are found with `dlsym`.
cdef struct FabricCalls:
    uint32_t (*version)() noexcept nogil
    int (*getinfo)(uint32_t, const char*, const char*, uint64_t, fi_info*, fi_info**) noexcept nogil
    fi_info* (*dupinfo)(fi_info*) noexcept nogil
    void (*freeinfo)(fi_info*) noexcept nogil
    int (*fabric)(fi_fabric_attr*, fid_fabric**, void*) noexcept nogil
    const char* (*strerror)(int) noexcept nogil

cdef class Provider:
    cdef fi_info* info
    cdef readonly str name
    cdef readonly tuple protocol
    cdef readonly bint by_ip, takes_devices, takes_dmabuf

cdef int open_fabric(Provider choice, fid_fabric** fabric) noexcept nogil
cdef void enter(Signals* saved) noexcept nogil
cdef void leave(Signals* saved) noexcept nogil
cdef object error_of(str call, int code)
