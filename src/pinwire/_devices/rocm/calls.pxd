# The HSA runtime's types, as far as compiled code uses them.

from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    STATUS_ERROR = 0x1000
    STATUS_ERROR_INVALID_ARGUMENT = 0x1001
    STATUS_ERROR_INVALID_ALLOCATION = 0x1003
    STATUS_ERROR_OUT_OF_RESOURCES = 0x1008
    EXT_POINTER_TYPE_UNKNOWN = 0
    SIGNAL_CONDITION_LT = 2
    WAIT_STATE_BLOCKED = 0

cdef struct IpcHandle:
    uint32_t words[8]

cdef struct PointerInfo:
    uint32_t size
    int type
    char* agentBaseAddress
    char* hostBaseAddress
    size_t sizeInBytes
    void* userData
    uint64_t agentOwner
    uint32_t global_flags

ctypedef void (*FreeCallback)(void*, void*) noexcept nogil

# Each type is named for the vendor's function, without the hsa_ prefix.
ctypedef int (*amd_pointer_info)(void*, PointerInfo*, void*, void*, void*) noexcept nogil
ctypedef int (*memory_copy)(void*, void*, size_t) noexcept nogil
ctypedef int (*amd_memory_async_copy)(
    void*, uint64_t, void*, uint64_t, size_t, uint32_t, void*, uint64_t
) noexcept nogil
ctypedef int (*signal_create)(int64_t, uint32_t, void*, uint64_t*) noexcept nogil
ctypedef int (*signal_destroy)(uint64_t) noexcept nogil
ctypedef void (*signal_store_screlease)(uint64_t, int64_t) noexcept nogil
ctypedef int64_t (*signal_wait_scacquire)(uint64_t, int, int64_t, uint64_t, int) noexcept nogil
ctypedef int (*amd_memory_lock)(void*, size_t, uint64_t*, int, char**) noexcept nogil
ctypedef int (*amd_memory_unlock)(void*) noexcept nogil
ctypedef int (*amd_ipc_memory_create)(void*, size_t, IpcHandle*) noexcept nogil
ctypedef int (*amd_ipc_memory_attach)(
    IpcHandle*, size_t, uint32_t, uint64_t*, char**
) noexcept nogil
ctypedef int (*amd_ipc_memory_detach)(void*) noexcept nogil
ctypedef int (*amd_register_deallocation_callback)(void*, FreeCallback, void*) noexcept nogil
