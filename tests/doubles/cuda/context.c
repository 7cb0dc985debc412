/* Start-up, devices and each thread's stack of contexts. */
#include "double.h"

#include <pthread.h>

int device_count, first_device;
CUresult sticky;
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static bool started, forked;
static struct CUctx_st contexts[2 * MOST_DEVICES]; /* the primary ones, and then those created */
static int created;
static __thread CUcontext stack[64];
static __thread int depth;

#define REQUIRE_DEVICE(device) REQUIRE(0 <= (device) && (device) < device_count, INVALID_DEVICE)

CUresult enter(const char *call, enum need need, bool *locked) {
    TRY(double_enter(call));
    REQUIRE(!forked, NOT_INITIALIZED);
    pthread_mutex_lock(&guard);
    *locked = true;
    REQUIRE(need == NOTHING || started, NOT_INITIALIZED);
    if (need != CONTEXT)
        return CUDA_SUCCESS;
    REQUIRE(depth, INVALID_CONTEXT);
    REQUIRE(current()->references, CONTEXT_IS_DESTROYED);
    return sticky;
}

void leave(bool *locked) {
    if (*locked)
        pthread_mutex_unlock(&guard);
}

void pause_unlocked(void) {
    pthread_mutex_unlock(&guard);
    usleep(200);
    pthread_mutex_lock(&guard);
}

CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

/* The other device may be one that this process cannot list. */
CUresult reach(int device, int physical) {
    REQUIRE(physical == first_device + device || !double_switch("NO_PEER_ACCESS", 0),
            PEER_ACCESS_UNSUPPORTED);
    return CUDA_SUCCESS;
}

static void in_child(void) { forked = true; }

CUresult cuInit(unsigned flags) {
    ENTER(NOTHING);
    REQUIRE(!flags, INVALID_VALUE);
    if (started)
        return CUDA_SUCCESS;
    device_count = double_switch("DEVICES", 2);
    first_device = double_switch("FIRST_DEVICE", 0);
    REQUIRE(device_count || double_switch("INIT_WITHOUT_DEVICES", 0), NO_DEVICE);
    REQUIRE(device_count <= MOST_DEVICES, INVALID_DEVICE);
    REQUIRE(start_addresses() && start_heap(), OUT_OF_MEMORY);
    pthread_atfork(NULL, NULL, in_child);
    started = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(NOTHING);
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(INIT);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(INIT);
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    memcpy(uuid->bytes, "cuda\0double\0gpu", 15);
    uuid->bytes[15] = first_device + device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    *bytes = capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    REQUIRE_DEVICE(peer);
    *can = device != peer && !reach(device, first_device + peer);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
        *value = double_switch("MAX_PITCH", INT32_MAX);
        break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = !double_switch("NO_DMABUF", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
        *value = !double_switch("NO_IPC", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
        *value = !double_switch("NO_READ_ONLY_PINS", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        *value = 1;
        break;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    *context = &contexts[device];
    contexts[device].device = device;
    contexts[device].references++;
    double_add("contexts", 1);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    REQUIRE(contexts[device].references, INVALID_CONTEXT);
    contexts[device].references--;
    double_add("contexts", -1);
    for (size_t index = 0; !contexts[device].references && index < known.count; index++)
        if (known.at[index]->context == &contexts[device])
            double_violation("the last release of a context destroys memory that is in use");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    *flags = 0;
    *active = contexts[device].references > 0;
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    size_t index = context - contexts;
    REQUIRE(index < (size_t)device_count || index - MOST_DEVICES < (size_t)created,
            INVALID_CONTEXT);
    REQUIRE(depth < 64, OUT_OF_MEMORY);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                     CUdevice device) {
    ENTER(INIT);
    REQUIRE_DEVICE(device);
    REQUIRE(!parameters && !flags && created < MOST_DEVICES, INVALID_VALUE);
    *context = &contexts[MOST_DEVICES + created++];
    **context = (struct CUctx_st){.device = device, .references = 1};
    return push(*context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(INIT);
    return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER(INIT);
    REQUIRE(depth, INVALID_CONTEXT);
    if (context)
        *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(INIT);
    depth -= depth > 0;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(INIT);
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(CONTEXT);
    *device = current()->device;
    return CUDA_SUCCESS;
}
