# What compiled code needs of cuda.h, under the same names.

from libc.stdint cimport uint32_t, uint64_t

from pinwire._devices.engine cimport Outcome

cdef enum:
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_ALREADY_MAPPED = 208
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
    CU_MEMORYTYPE_HOST = 1
    CU_MEMORYTYPE_DEVICE = 2
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 7
    CU_STREAM_NON_BLOCKING = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
    CU_EVENT_DISABLE_TIMING = 2
    CU_MEMHOSTALLOC_PORTABLE = 1
    CU_MEMHOSTREGISTER_PORTABLE = 1
    CU_IPC_HANDLE_SIZE = 64
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
    CU_MEM_LOCATION_TYPE_DEVICE = 1
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3

cdef struct CUipcMemHandle:
    char reserved[64]

cdef struct CUmemLocation:
    int type
    int id

cdef struct CUmemAccessDesc:
    CUmemLocation location
    int flags

cdef struct CUDA_MEMCPY2D:
    size_t srcXInBytes
    size_t srcY
    int srcMemoryType
    void* srcHost
    uint64_t srcDevice
    void* srcArray
    size_t srcPitch
    size_t dstXInBytes
    size_t dstY
    int dstMemoryType
    void* dstHost
    uint64_t dstDevice
    void* dstArray
    size_t dstPitch
    size_t WidthInBytes
    size_t Height

# The fields are in the order of `CALLS` in calls.py. A function that the driver lacks is NULL.
cdef struct Calls:
    int (*cuCtxPushCurrent_v2)(void*) noexcept nogil
    int (*cuCtxPopCurrent_v2)(void**) noexcept nogil
    int (*cuCtxSynchronize)() noexcept nogil
    int (*cuStreamCreate)(void**, unsigned) noexcept nogil
    int (*cuStreamSynchronize)(void*) noexcept nogil
    int (*cuStreamDestroy_v2)(void*) noexcept nogil
    int (*cuMemHostAlloc)(void**, size_t, unsigned) noexcept nogil
    int (*cuMemFreeHost)(void*) noexcept nogil
    int (*cuMemcpyHtoDAsync_v2)(uint64_t, void*, size_t, void*) noexcept nogil
    int (*cuMemcpyDtoHAsync_v2)(void*, uint64_t, size_t, void*) noexcept nogil
    int (*cuMemcpyDtoDAsync_v2)(uint64_t, uint64_t, size_t, void*) noexcept nogil
    int (*cuMemcpy2DAsync_v2)(CUDA_MEMCPY2D*, void*) noexcept nogil
    int (*cuMemGetAddressRange_v2)(uint64_t*, size_t*, uint64_t) noexcept nogil
    int (*cuPointerGetAttributes)(unsigned, int*, void**, uint64_t) noexcept nogil
    int (*cuIpcOpenMemHandle_v2)(uint64_t*, CUipcMemHandle, unsigned) noexcept nogil
    int (*cuIpcCloseMemHandle)(uint64_t) noexcept nogil
    int (*cuMemRetainAllocationHandle)(uint64_t*, void*) noexcept nogil
    int (*cuMemRelease)(uint64_t) noexcept nogil
    int (*cuMemExportToShareableHandle)(void*, uint64_t, int, uint64_t) noexcept nogil
    int (*cuMemImportFromShareableHandle)(uint64_t*, void*, int) noexcept nogil
    int (*cuMemAddressReserve)(uint64_t*, size_t, size_t, uint64_t, uint64_t) noexcept nogil
    int (*cuMemAddressFree)(uint64_t, size_t) noexcept nogil
    int (*cuMemMap)(uint64_t, size_t, size_t, uint64_t, uint64_t) noexcept nogil
    int (*cuMemUnmap)(uint64_t, size_t) noexcept nogil
    int (*cuMemSetAccess)(uint64_t, size_t, CUmemAccessDesc*, size_t) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*cuStreamIsCapturing)(void*, int*) noexcept nogil
    int (*cuStreamQuery)(void*) noexcept nogil
    int (*cuStreamGetCtx)(void*, void**) noexcept nogil
    int (*cuStreamWaitEvent)(void*, void*, unsigned) noexcept nogil
    int (*cuEventCreate)(void**, unsigned) noexcept nogil
    int (*cuEventRecord)(void*, void*) noexcept nogil
    int (*cuCtxRecordEvent)(void*, void*) noexcept nogil
    int (*cuEventQuery)(void*) noexcept nogil
    int (*cuEventDestroy_v2)(void*) noexcept nogil
    int (*cuMemHostRegister_v2)(void*, size_t, unsigned) noexcept nogil
    int (*cuMemHostUnregister)(void*) noexcept nogil
    int (*cuModuleLoadData)(void**, void*) noexcept nogil
    int (*cuModuleGetFunction)(void**, void*, char*) noexcept nogil
    int (*cuLaunchKernel)(
        void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
        void**
    ) noexcept nogil

cdef Calls cu
cdef uint32_t generation  # the fork generation of the process that started the driver

cdef Outcome status(const char* call, int code) noexcept nogil
cdef Outcome enter(void* context, int* mode) noexcept nogil
cdef bint enter_to_release(void* context, int* mode) noexcept nogil
cdef void leave(int mode) noexcept nogil
