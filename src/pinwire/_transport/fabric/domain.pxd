from libc.stdint cimport uint32_t, uint64_t
from pinwire._linux.atomics cimport Mutex
from pinwire._util.buffer cimport Buffer
from pinwire._transport.fabric.cm cimport Connector, SharedFabric
from pinwire._transport.fabric.library cimport Provider
from pinwire._transport.fabric.ofi cimport (
    MrRequest, fi_cq_data_entry, fid_av, fid_cq, fid_domain, fid_ep, fid_fabric, fid_mr
)
from pinwire._transport.mr_set cimport Registered

cdef enum:
    MAX_NAME = 128

# A libfabric endpoint for one peer. An FI_EP_RDM one has an address vector, and an FI_EP_MSG one
# has a connector, and no `ep` until one side has dialled. A closed port is all zeros.
cdef struct Port:
    fid_av* av
    fid_cq* cq
    fid_ep* ep
    Connector connector
    bint dials
    bint borrows_queue  # `cq` is another port's
    bint has_descriptor
    int descriptor  # the wait descriptor of the completion queue
    uint64_t peer
    bint is_connected  # a message has come from the peer, or reached it
    size_t name_size
    char name[<int>MAX_NAME]
    const char* failed_call

cdef class FabricDomain:
    cdef Provider choice
    cdef Mutex mutex
    cdef fid_fabric* fabric
    cdef SharedFabric* shared  # the owner of `fabric`, if the endpoints are FI_EP_MSG
    cdef fid_domain* domain
    cdef uint32_t generation
    cdef uint64_t users  # counts the owner and each memory region
    cdef bint closed
    cdef Buffer for_peer  # a Registered for each host region that the peer may read
    cdef Buffer suspects  # sockets that the provider may have leaked; see `leaked_sockets`
    cdef bint needs_local, by_address
    cdef bint by_hardware  # a card moves the bytes, and the provider's completions come from it

    cdef int register(self, MrRequest* request, fid_mr** region) noexcept nogil
    cdef void deregister(self, fid_mr* region) noexcept nogil
    cdef Registered* find_shown(self, uint64_t key) noexcept nogil
    cdef void drop_user(self) noexcept nogil
    cdef int open_port(self, Port* port, bint dials, Port* beside) noexcept nogil
    cdef int open_endpoint(self, Port* port) noexcept nogil
    cdef int introduce(self, Port* port, const char* name, size_t size) noexcept nogil
    cdef int connect(self, Port* port) noexcept nogil
    cdef int open_queue(self, Port* port) noexcept nogil
    cdef void close_port(self, Port* port) noexcept nogil
    cdef bint may_sleep(self, Port* port) noexcept nogil

cdef int complete(Port* port, fi_cq_data_entry* entries, int most, int* error) noexcept nogil
