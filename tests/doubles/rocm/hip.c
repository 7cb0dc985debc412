/* HIP on top of the HSA double. Work on a stream runs only when that stream is waited for. */
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "state.h"

struct fill {
    struct fill *next;
    void *address;
    size_t size;
    int byte;
    hipStream_t awaited; /* if this is a wait for another stream instead */
    long position;
};

struct ihipStream_t {
    struct ihipStream_t *next;
    int device;
    bool blocking;
    struct fill *first, *last;
    long queued, done;
};

struct ihipEvent_t {
    int device, polls;
    hipStream_t stream;
    long position;
};

static hipStream_t streams, null_streams[16];
static __thread int ordinal;
static __thread hipError_t last_error;
static __thread hipStreamCaptureMode own_mode = hipStreamCaptureModeGlobal;
static hipStream_t captured; /* in the global mode; nothing is recorded */
static bool spoiled;
static int hidden; /* HIP skips this many devices, as under HIP_VISIBLE_DEVICES */

static hipStream_t new_stream(int device, bool blocking) {
    struct ihipStream_t stream = {.next = streams, .device = device, .blocking = blocking};
    return streams = memcpy(malloc(sizeof stream), &stream, sizeof stream);
}

static void start(void) {
    if (hsa_init())
        return;
    hidden = double_switch("HIP_HIDDEN", 0);
    for (int device = hidden; device < device_count(); device++)
        null_streams[device - hidden] = new_stream(device, true);
}

static hipError_t ready(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return in_child() ? hipErrorNotInitialized : null_streams[0] ? hipSuccess : hipErrorNoDevice;
}

#define BEGIN TRY(double_enter(__func__)); TRY(ready()); LOCKED

static hipError_t resolve(hipStream_t *stream) {
    if (!*stream)
        *stream = null_streams[ordinal];
    for (hipStream_t known = streams; known; known = known->next)
        if (known == *stream)
            return hipSuccess;
    return hipErrorInvalidHandle;
}

static hipError_t spoil_capture(void) {
    spoiled |= captured != NULL;
    return captured ? hipErrorStreamCaptureUnsupported : hipSuccess;
}

static hipError_t check_capture(void) {
    return own_mode == hipStreamCaptureModeRelaxed ? hipSuccess : spoil_capture();
}

static void enqueue(hipStream_t stream, struct fill given) {
    struct fill *fill = memcpy(malloc(sizeof given), &given, sizeof given);
    *(stream->first ? &stream->last->next : &stream->first) = fill;
    stream->last = fill;
    stream->queued++;
}

static void run(hipStream_t stream, long position) {
    for (struct fill *fill; stream->done < position; stream->done++, free(fill)) {
        fill = stream->first;
        stream->first = fill->next;
        if (fill->awaited) {
            run(fill->awaited, fill->position);
            continue;
        }
        char *bytes = bytes_at(fill->address, fill->size, stream->device);
        if (bytes)
            memset(bytes, fill->byte, fill->size);
    }
}

static void run_all(int device, bool only_blocking) {
    for (hipStream_t stream = streams; stream; stream = stream->next)
        if (stream->device == device && (stream->blocking || !only_blocking))
            run(stream, stream->queued);
}

/* The caller holds the lock, which this gives up for as long as the device's work is stalled. */
static void wait_for_device(int device) {
    double_add("device_waits", 1);
    for (hipStream_t stream = streams; stream; stream = stream->next)
        while (stream->device == device && stream->first && double_switch("STALL", 0)) {
            drop_lock(NULL);
            usleep(1000);
            take_lock();
        }
    run_all(device, false);
}

static void drain(hipStream_t stream, long position) {
    run(stream, position);
    if (stream == null_streams[stream->device - hidden])
        run_all(stream->device, true);
}

const char *hipGetErrorString(hipError_t error) {
    double_enter(__func__);
    if (error == hipErrorStreamCaptureUnsupported)
        return "not while a stream is capturing";
    return error == hipErrorInvalidHandle ? "no such handle" : "something went wrong in HIP";
}

hipError_t hipGetLastError(void) {
    TRY(double_enter(__func__));
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

hipError_t hipGetDeviceCount(int *count) {
    *count = 0;
    BEGIN;
    *count = device_count() - hidden;
    return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char *text, int size, int number) {
    BEGIN;
    if (number < 0 || number >= device_count() - hidden)
        return hipErrorInvalidDevice;
    snprintf(text, size, "0001:%02x:03.0", 0x1a + physical_of(number + hidden));
    return hipSuccess;
}

hipError_t hipGetDevice(int *number) {
    BEGIN;
    *number = ordinal;
    return hipSuccess;
}

hipError_t hipSetDevice(int number) {
    BEGIN;
    if (number < 0 || number >= device_count() - hidden)
        return hipErrorInvalidDevice;
    ordinal = number;
    return hipSuccess;
}

hipError_t hipMalloc(void **pointer, size_t size) {
    BEGIN;
    TRY(check_capture());
    if (allocate_on(ordinal + hidden, size, pointer))
        return last_error = hipErrorOutOfMemory;
    find_block(*pointer)->reach = ~0u; /* as once peer access has been enabled */
    return hipSuccess;
}

hipError_t hipMallocManaged(void **pointer, size_t size, unsigned flags) {
    BEGIN;
    (void)flags;
    if (allocate_on(CPU, size, pointer))
        return last_error = hipErrorOutOfMemory;
    find_block(*pointer)->reach = ~0u;
    find_block(*pointer)->managed_on = ordinal + 1;
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute attribute, hipDeviceptr_t at) {
    BEGIN;
    struct block *block = find_block(at);
    if (!block)
        return last_error = hipErrorInvalidValue;
    if (attribute == HIP_POINTER_ATTRIBUTE_IS_MANAGED)
        *(bool *)data = block->managed_on;
    else if (attribute == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)data = block->managed_on ? block->managed_on - 1 : block->device - hidden;
    else
        return last_error = hipErrorNotSupported;
    return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t at) {
    BEGIN;
    struct block *block = find_block(at);
    if (!block)
        return last_error = hipErrorNotFound;
    *base = block->address, *size = block->size;
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total) {
    BEGIN;
    *total = double_switch("MEMORY", 16l << 30);
    *free_bytes = *total - double_count("bytes");
    return hipSuccess;
}

hipError_t hipHostMalloc(void **pointer, size_t size, unsigned flags) {
    BEGIN;
    (void)flags;
    return allocate_on(CPU, size, pointer) ? hipErrorOutOfMemory : hipSuccess;
}

static hipError_t release(void *pointer) {
    {
        LOCKED;
        struct block *block = find_block(pointer);
        TRY(check_capture());
        if (block)
            wait_for_device(block->device);
    }
    return free_block(pointer) ? hipErrorInvalidValue : hipSuccess;
}

hipError_t hipFree(void *pointer) {
    int injected = double_enter(__func__);
    TRY(ready());
    TRY(release(pointer));
    return injected;
}

hipError_t hipHostFree(void *pointer) {
    TRY(double_enter(__func__));
    TRY(ready());
    return release(pointer);
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    BEGIN;
    *stream = new_stream(ordinal + hidden, !(flags & hipStreamNonBlocking));
    return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) {
    (void)priority;
    TRY(double_enter(__func__));
    return hipStreamCreateWithFlags(stream, flags);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    BEGIN;
    (void)flags;
    TRY(resolve(&stream));
    if (event->stream && event->stream != stream && event->stream->done < event->position)
        enqueue(stream, (struct fill){.awaited = event->stream, .position = event->position});
    return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    BEGIN;
    hipStreamCaptureMode before = own_mode;
    own_mode = *mode, *mode = before;
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    BEGIN;
    if (captured || mode != hipStreamCaptureModeGlobal)
        return hipErrorNotSupported;
    captured = stream, spoiled = false;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    BEGIN;
    if (stream != captured)
        return hipErrorIllegalState;
    captured = NULL, *graph = NULL;
    return spoiled ? hipErrorStreamCaptureInvalidated : hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    BEGIN;
    TRY(resolve(&stream));
    *status = stream == captured ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *address, int byte, size_t size, hipStream_t stream) {
    BEGIN;
    TRY(resolve(&stream));
    enqueue(stream, (struct fill){.address = address, .size = size, .byte = byte});
    return hipSuccess;
}

hipError_t hipMemcpyWithStream(
    void *target, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream) {
    BEGIN;
    TRY(resolve(&stream));
    drain(stream, stream->queued);
    if (!size)
        return hipSuccess;
    char *to = kind == hipMemcpyDeviceToHost ? target : bytes_at(target, size, CPU);
    const char *from = kind == hipMemcpyHostToDevice ? source : bytes_at(source, size, CPU);
    if (!to || !from)
        return hipErrorInvalidValue;
    struct block *block = find_block(source);
    if (block && block->device >= 0 && block->written_in > acquires[block->device] &&
        double_switch("STALE_CACHES", 0))
        double_violation("HIP reads %p through caches that are older than HSA's copy", source);
    memmove(to, from, size);
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    BEGIN;
    TRY(resolve(&stream));
    drain(stream, stream->queued);
    return hipSuccess;
}

hipError_t hipDeviceSynchronize(void) {
    BEGIN;
    TRY(spoil_capture());
    wait_for_device(ordinal + hidden);
    double_add("syncs", 1);
    return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    BEGIN;
    if (flags & ~hipEventDisableTiming)
        return hipErrorInvalidValue;
    *event = calloc(1, sizeof **event);
    (*event)->device = ordinal + hidden;
    double_add("events", 1);
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    BEGIN;
    TRY(resolve(&stream));
    if (event->device != stream->device)
        return hipErrorInvalidHandle;
    if (stream == captured)
        double_violation("an event becomes part of the user's graph");
    event->stream = stream, event->position = stream->queued, event->polls = 0;
    double_add("syncs", 1);
    return hipSuccess;
}

static hipError_t complete(hipEvent_t event) {
    drain(event->stream, event->position);
    acquires[event->device]++;
    return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
    BEGIN;
    TRY(check_capture());
    if (!event->stream)
        return hipSuccess;
    bool pending = event->stream->done < event->position;
    if (pending && (++event->polls < 3 || double_switch("STALL", 0)))
        return last_error = hipErrorNotReady;
    return complete(event);
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    BEGIN;
    TRY(check_capture());
    return event->stream ? complete(event) : hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    int injected = double_enter(__func__);
    free(event);
    double_add("events", -1);
    return injected;
}
