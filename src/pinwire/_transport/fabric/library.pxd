from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.fabric.ofi cimport Signals, fi_fabric_attr, fi_info, fid_fabric

cdef enum:
    OLDEST = 1 << 16 | 17
    WITH_DMABUF = 1 << 16 | 20  # also the newest API version that pinwire asks for
    QUEUE_DEPTH = 128       # more than a port ever has posted, in either direction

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
    cdef readonly str card  # the name of the domain
    cdef readonly str host  # the IP address that it is bound to, or ""
    cdef readonly tuple protocol
    cdef readonly bint by_ip, takes_devices, takes_dmabuf
    cdef readonly bint is_connected  # its endpoints are FI_EP_MSG, and not FI_EP_RDM

cdef int open_fabric(fi_info* info, fid_fabric** fabric) noexcept nogil
cdef void free_info(fi_info* info) noexcept nogil
cdef void enter(Signals* saved) noexcept nogil
cdef void leave(Signals* saved) noexcept nogil
cdef object error_of(str call, int code)
