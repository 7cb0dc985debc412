# The part of libfabric that pinwire uses. These calls are inline functions that dispatch through
# their objects' tables, so they need no linking.

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "pinwire/_transport/fabric/ofi.h" nogil:
    const uint64_t FI_MSG, FI_RMA, FI_HMEM, FI_SEND, FI_RECV, FI_READ, FI_REMOTE_READ, FI_TRANSMIT
    const uint64_t FI_CONTEXT, FI_CONTEXT2, FI_SOURCE, FI_ORDER_SAS, FI_ADDR_UNSPEC
    const uint64_t FI_REMOTE_COMM, FI_WRITE, FI_REMOTE_WRITE, FI_REMOTE_CQ_DATA, FI_RX_CQ_DATA

    enum:
        FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY, FI_MR_HMEM
        FI_EP_RDM, FI_THREAD_DOMAIN, FI_RM_ENABLED, FI_PROGRESS_MANUAL, FI_AV_TABLE
        FI_EP_MSG, FI_THREAD_SAFE, FI_CONNREQ, FI_CONNECTED, FI_SHUTDOWN
        FI_CQ_FORMAT_DATA, FI_WAIT_NONE, FI_WAIT_FD, FI_GETWAIT
        FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6
        FI_HMEM_SYSTEM, FI_HMEM_CUDA, FI_HMEM_ROCR, FI_HMEM_NEURON
        FI_EAGAIN, FI_EAVAIL, FI_EINTR, FI_EINVAL, FI_EIO

    struct fid:
        void* context
    struct fid_fabric:
        fid fid
    struct fid_domain:
        fid fid
    struct fid_av:
        fid fid
    struct fid_cq:
        fid fid
    struct fid_ep:
        fid fid
    struct fid_pep:
        fid fid
    struct fid_eq:
        fid fid
    struct fid_mr:
        fid fid
    struct fi_context2:
        void* internal[8]

    struct fi_tx_attr:
        uint64_t msg_order
        size_t inject_size
        size_t size
    struct fi_rx_attr:
        uint64_t msg_order
        size_t size
    struct fi_ep_attr:
        int type
        uint32_t protocol
        uint32_t protocol_version
    struct fi_domain_attr:
        char* name
        int threading
        int data_progress
        int resource_mgmt
        int mr_mode
        size_t mr_key_size
    struct fi_fabric_attr:
        char* name
        char* prov_name
    struct fi_info:
        fi_info* next
        uint64_t caps
        uint64_t mode
        uint32_t addr_format
        size_t src_addrlen, dest_addrlen
        void* src_addr
        void* dest_addr
        fid* handle
        fi_tx_attr* tx_attr
        fi_rx_attr* rx_attr
        fi_ep_attr* ep_attr
        fi_domain_attr* domain_attr
        fi_fabric_attr* fabric_attr

    struct fi_av_attr:
        int type
        size_t count
    struct fi_cq_attr:
        size_t size
        int format
        int wait_obj
    struct fi_cq_data_entry:
        void* op_context
        uint64_t flags
        size_t len
        uint64_t data
    struct fi_cq_err_entry:
        void* op_context
        int err
    struct fi_eq_attr:
        int wait_obj
    struct fi_eq_err_entry:
        fid* fid
        int err
    struct fi_mr_attr:
        uint64_t access
        uint64_t requested_key

    ctypedef struct MrRequest "pw_mr_request":
        fi_mr_attr attr
        uint64_t flags
    ctypedef struct CqError "pw_cq_error":
        fi_cq_err_entry entry
    ctypedef struct EqError "pw_eq_error":
        fi_eq_err_entry entry
    ctypedef struct CmEvent "pw_cm_event":
        fid* fid
        fi_info* info
        char data[256]
    ctypedef struct Signals "pw_signals":
        pass

    void ask_for_span "pw_ask_for_span"(MrRequest* request, uint64_t address, uint64_t length)
    void ask_for_dmabuf "pw_ask_for_dmabuf"(
        MrRequest* request, int fd, uint64_t offset, uint64_t length, uint64_t base
    )
    void name_device "pw_name_device"(MrRequest* request, int iface, int number)
    const char* file_of "pw_file_of"(void* symbol)
    void save_signals "pw_save_signals"(Signals* saved)
    void restore_signals "pw_restore_signals"(Signals* saved)

    int fi_close(fid* object)
    int fi_control(fid* object, int command, void* argument)
    int fi_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context)
    int fi_av_open(fid_domain* domain, fi_av_attr* attr, fid_av** av, void* context)
    int fi_av_insert(fid_av* av, void* name, size_t count, void* found, uint64_t flags, void*)
    int fi_cq_open(fid_domain* domain, fi_cq_attr* attr, fid_cq** cq, void* context)
    ssize_t fi_cq_read(fid_cq* cq, void* entries, size_t count)
    ssize_t fi_cq_readerr(fid_cq* cq, fi_cq_err_entry* entry, uint64_t flags)
    int fi_trywait(fid_fabric* fabric, fid** objects, int count)
    int fi_endpoint(fid_domain* domain, fi_info* info, fid_ep** ep, void* context)
    int fi_ep_bind(fid_ep* ep, fid* object, uint64_t flags)
    int fi_enable(fid_ep* ep)
    int fi_getname(fid* object, void* name, size_t* size)
    int fi_eq_open(fid_fabric* fabric, fi_eq_attr* attr, fid_eq** eq, void* context)
    ssize_t fi_eq_read(fid_eq* eq, uint32_t* kind, void* event, size_t size, uint64_t flags)
    ssize_t fi_eq_readerr(fid_eq* eq, fi_eq_err_entry* entry, uint64_t flags)
    int fi_passive_ep(fid_fabric* fabric, fi_info* info, fid_pep** pep, void* context)
    int fi_pep_bind(fid_pep* pep, fid* object, uint64_t flags)
    int fi_listen(fid_pep* pep)
    int fi_connect(fid_ep* ep, void* peer, void* data, size_t size)
    int fi_accept(fid_ep* ep, void* data, size_t size)
    int fi_reject(fid_pep* pep, fid* request, void* data, size_t size)
    int fi_mr_regattr(fid_domain* domain, fi_mr_attr* attr, uint64_t flags, fid_mr** mr)
    void* fi_mr_desc(fid_mr* mr)
    uint64_t fi_mr_key(fid_mr* mr)
    ssize_t fi_recv(fid_ep* ep, void* data, size_t size, void* desc, uint64_t peer, void* context)
    ssize_t fi_send(fid_ep* ep, void* data, size_t size, void* desc, uint64_t peer, void* context)
    ssize_t fi_inject(fid_ep* ep, void* data, size_t size, uint64_t peer)
    ssize_t fi_write(
        fid_ep* ep, void* data, size_t size, void* desc, uint64_t peer, uint64_t address,
        uint64_t key, void* context
    )
    ssize_t fi_writedata(
        fid_ep* ep, void* data, size_t size, void* desc, uint64_t word, uint64_t peer,
        uint64_t address, uint64_t key, void* context
    )
    ssize_t fi_read(
        fid_ep* ep, void* data, size_t size, void* desc, uint64_t peer, uint64_t address,
        uint64_t key, void* context
    )
