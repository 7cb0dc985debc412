from libc.stdint cimport uint32_t, uint64_t
from pinwire._transport.fabric.ofi cimport (
    fi_info, fid_cq, fid_domain, fid_ep, fid_eq, fid_fabric, fid_pep
)

# A fabric and its event queue, which all this process's connections through that fabric share.
cdef struct SharedFabric:
    SharedFabric* next
    char* name
    fid_fabric* fabric
    fid_eq* eq
    uint64_t users

# How far an FI_EP_MSG endpoint has come in connecting. It is the context of its libfabric objects.
cdef struct Connector:
    SharedFabric* shared
    fid_pep* listener  # on the side that does not dial, until it has accepted
    uint64_t secret    # the listener accepts only a request that carries this
    fi_info* request   # such a request, until it has an endpoint
    bint must_accept
    bint is_established
    int error

cdef int join(fi_info* info, SharedFabric** shared) noexcept nogil
cdef void leave(SharedFabric* shared) noexcept nogil
cdef int listen(Connector* connector, fi_info* info, char* name, size_t* size) noexcept nogil
cdef int dial(
    Connector* connector, fid_domain* domain, fi_info* info, fid_cq* cq, fid_ep** ep, char* name,
    size_t size
) noexcept nogil
cdef int advance(Connector* connector, fid_domain* domain, fid_cq* cq, fid_ep** ep) noexcept nogil
cdef void close(Connector* connector, fid_ep* ep) noexcept nogil

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void* data, size_t size, unsigned int flags)
