# The HSA runtime's types, as far as compiled code uses them.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from pinwire._devices.engine cimport Outcome

cdef enum:
    STATUS_ERROR = 0x1000
    STATUS_ERROR_INVALID_ARGUMENT = 0x1001
    STATUS_ERROR_INVALID_ALLOCATION = 0x1003
    STATUS_ERROR_INVALID_AGENT = 0x1004
    STATUS_ERROR_OUT_OF_RESOURCES = 0x1008
    EXT_POINTER_TYPE_UNKNOWN = 0
    EXT_POINTER_TYPE_HSA = 1
    EXT_POINTER_TYPE_HSA_VMEM = 6
    AMD_SIGNAL_AMD_GPU_ONLY = 1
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

cdef struct PitchedPointer:
    char* base
    size_t pitch
    size_t slice

cdef struct Dim3:
    uint32_t x
    uint32_t y
    uint32_t z

ctypedef void (*FreeCallback)(void*, void*) noexcept nogil

# The fields are in the order of `CALLS` in calls.py, and have its names without the hsa_ prefix.
cdef struct Calls:
    int (*amd_pointer_info)(void*, PointerInfo*, void*, void*, void*) noexcept nogil
    int (*memory_copy)(void*, void*, size_t) noexcept nogil
    int (*amd_memory_async_copy)(
        void*, uint64_t, void*, uint64_t, size_t, uint32_t, void*, uint64_t
    ) noexcept nogil
    int (*amd_memory_async_copy_rect)(
        PitchedPointer*, Dim3*, PitchedPointer*, Dim3*, Dim3*, uint64_t, int, uint32_t, void*,
        uint64_t
    ) noexcept nogil
    # This one is NULL in all but the latest runtimes.
    int (*amd_memory_async_batch_copy)(void*, uint32_t, uint32_t, void*) noexcept nogil
    int (*amd_signal_create)(int64_t, uint32_t, void*, uint64_t, uint64_t*) noexcept nogil
    int (*signal_destroy)(uint64_t) noexcept nogil
    void (*signal_store_screlease)(uint64_t, int64_t) noexcept nogil
    int64_t (*signal_wait_scacquire)(uint64_t, int, int64_t, uint64_t, int) noexcept nogil
    # This one is NULL in older runtimes too.
    uint32_t (*amd_signal_wait_all)(
        uint32_t, uint64_t*, int*, int64_t*, uint64_t, int, int64_t*
    ) noexcept nogil
    int (*amd_memory_lock)(void*, size_t, uint64_t*, int, char**) noexcept nogil
    int (*amd_memory_unlock)(void*) noexcept nogil
    int (*amd_memory_pool_free)(void*) noexcept nogil
    int (*amd_ipc_memory_create)(void*, size_t, IpcHandle*) noexcept nogil
    int (*amd_ipc_memory_attach)(IpcHandle*, size_t, uint32_t, uint64_t*, char**) noexcept nogil
    int (*amd_ipc_memory_detach)(void*) noexcept nogil
    int (*amd_register_deallocation_callback)(void*, FreeCallback, void*) noexcept nogil

cdef Calls hsa

cdef bint is_inherited() noexcept nogil
cdef Outcome checked(const char* call, int status) noexcept nogil
