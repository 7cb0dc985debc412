/* Error texts, look-up by name and version, and the symbols of the 32-bit ABI. */
#include "double.h"

#define ERROR(name, text) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, text}
static const struct {
    CUresult status;
    const char *name, *text;
} errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "initialization error"),
    ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_CONTEXT, "invalid device context"),
    ERROR(MAP_FAILED, "mapping of buffer object failed"),
    ERROR(ALREADY_MAPPED, "resource already mapped"),
    ERROR(PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    ERROR(OPERATING_SYSTEM, "OS call failed"),
    ERROR(INVALID_HANDLE, "invalid resource handle"),
    ERROR(NOT_FOUND, "named symbol not found"),
    ERROR(NOT_READY, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, "the memory range is already mapped"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, "the pointer is not in a registered memory region"),
    ERROR(NOT_SUPPORTED, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(UNKNOWN, "unknown error"),
};

static CUresult explain(CUresult status, const char **out, bool name) {
    *out = NULL;
    for (size_t index = 0; index < sizeof errors / sizeof *errors; index++)
        if (errors[index].status == status)
            *out = name ? errors[index].name : errors[index].text;
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
    TRY(double_enter(__func__));
    return explain(status, name, true);
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    TRY(double_enter(__func__));
    return explain(status, text, false);
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    TRY(double_enter(__func__));
    if (!context)
        return cuCtxSynchronize();
    TRY(cuCtxPushCurrent(context));
    CUresult status = cuCtxSynchronize();
    cuCtxPopCurrent(NULL);
    return status;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    TRY(double_enter(__func__));
    if (!context)
        return cuCtxGetDevice(device);
    *device = context->device;
    return CUDA_SUCCESS;
}

/* The name is the plain one, while the header's macros turn the function into the current one. */
#define SINCE(version, name) {#name, version, name}
static const struct {
    const char *name;
    int version;
    void *function;
} entries[] = {
    {"cuCtxSynchronize", 13000, cuCtxSynchronize_v2},
    {"cuCtxGetDevice", 13000, cuCtxGetDevice_v2},
    SINCE(12050, cuCtxCreate),
    SINCE(4000, cuCtxGetCurrent),
    SINCE(2000, cuCtxGetDevice),
    SINCE(4000, cuCtxPopCurrent),
    SINCE(4000, cuCtxPushCurrent),
    SINCE(4000, cuCtxSetCurrent),
    SINCE(2000, cuCtxSynchronize),
    SINCE(4000, cuDeviceCanAccessPeer),
    SINCE(2000, cuDeviceGet),
    SINCE(2000, cuDeviceGetAttribute),
    SINCE(2000, cuDeviceGetCount),
    SINCE(11040, cuDeviceGetUuid),
    SINCE(11000, cuDevicePrimaryCtxRelease),
    SINCE(7000, cuDevicePrimaryCtxRetain),
    SINCE(3020, cuDeviceTotalMem),
    SINCE(2020, cuDriverGetVersion),
    SINCE(2000, cuEventCreate),
    SINCE(4000, cuEventDestroy),
    SINCE(2000, cuEventQuery),
    SINCE(2000, cuEventRecord),
    SINCE(2000, cuEventSynchronize),
    SINCE(6000, cuGetErrorName),
    SINCE(6000, cuGetErrorString),
    SINCE(12000, cuGetProcAddress),
    SINCE(2000, cuInit),
    SINCE(4010, cuIpcCloseMemHandle),
    SINCE(4010, cuIpcGetMemHandle),
    SINCE(11000, cuIpcOpenMemHandle),
    SINCE(10020, cuMemAddressFree),
    SINCE(10020, cuMemAddressReserve),
    SINCE(3020, cuMemAlloc),
    SINCE(11020, cuMemAllocAsync),
    SINCE(6000, cuMemAllocManaged),
    SINCE(10020, cuMemCreate),
    SINCE(10020, cuMemExportToShareableHandle),
    SINCE(3020, cuMemFree),
    SINCE(2000, cuMemFreeHost),
    SINCE(3020, cuMemGetAddressRange),
    SINCE(10020, cuMemGetAllocationGranularity),
    SINCE(11070, cuMemGetHandleForAddressRange),
    SINCE(2020, cuMemHostAlloc),
    SINCE(3020, cuMemHostGetDevicePointer),
    SINCE(6050, cuMemHostRegister),
    SINCE(4000, cuMemHostUnregister),
    SINCE(10020, cuMemImportFromShareableHandle),
    SINCE(10020, cuMemMap),
    SINCE(10020, cuMemRelease),
    SINCE(11000, cuMemRetainAllocationHandle),
    SINCE(10020, cuMemSetAccess),
    SINCE(10020, cuMemUnmap),
    SINCE(3020, cuMemcpy2DAsync),
    SINCE(3020, cuMemcpyDtoD),
    SINCE(3020, cuMemcpyDtoDAsync),
    SINCE(3020, cuMemcpyDtoH),
    SINCE(3020, cuMemcpyDtoHAsync),
    SINCE(3020, cuMemcpyHtoD),
    SINCE(3020, cuMemcpyHtoDAsync),
    SINCE(3020, cuMemsetD8Async),
    SINCE(4000, cuPointerGetAttribute),
    SINCE(7000, cuPointerGetAttributes),
    SINCE(10010, cuStreamBeginCapture),
    SINCE(2000, cuStreamCreate),
    SINCE(4000, cuStreamDestroy),
    SINCE(10000, cuStreamEndCapture),
    SINCE(2000, cuStreamQuery),
    SINCE(2000, cuStreamSynchronize),
    SINCE(3020, cuStreamWaitEvent),
};

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
    TRY(double_enter(__func__));
    REQUIRE(!(flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM), NOT_SUPPORTED);
    *function = NULL;
    for (size_t index = 0; !*function && index < sizeof entries / sizeof *entries; index++)
        if (!strcmp(entries[index].name, name) && entries[index].version <= version)
            *function = entries[index].function;
    if (found)
        *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

#define OLD(name) \
    CUresult old_##name(void) __asm__(#name); \
    CUresult old_##name(void) { \
        double_violation(#name " takes 32-bit pointers and sizes"); \
        return CUDA_ERROR_INVALID_CONTEXT; \
    }
OLD(cuMemAlloc)
OLD(cuMemFree)
OLD(cuMemGetAddressRange)
OLD(cuMemcpyHtoD)
OLD(cuMemcpyDtoH)
OLD(cuMemcpyDtoD)
OLD(cuMemcpyHtoDAsync)
OLD(cuMemcpyDtoHAsync)
OLD(cuMemcpyDtoDAsync)
OLD(cuMemcpy2DAsync)
OLD(cuDeviceTotalMem)
OLD(cuMemHostGetDevicePointer)
