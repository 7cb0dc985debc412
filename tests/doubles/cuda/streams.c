/* Streams and events. Work runs as late as it may: when something waits for it. */
#include "double.h"

struct CUstream_st {
    CUcontext context;
    bool blocking;
    int polls;
    struct work *first, *last;
    CUstream next;
};
struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t order;
    int polls;
};
static CUstream streams; /* destroyed ones stay, since their work is still to run */
static struct table live_streams, live_events;
static uint64_t last_order;

#define LISTED(table, handle) overlapping(&table, (CUdeviceptr)(handle), 1)

static CUstream new_stream(bool blocking) {
    CUstream stream = malloc(sizeof *stream);
    *stream = (struct CUstream_st){.context = current(), .blocking = blocking, .next = streams};
    return streams = stream;
}

CUresult resolve(CUstream *stream) {
    static __thread CUstream own[MOST_DEVICES];
    if ((uintptr_t)*stream > (uintptr_t)CU_STREAM_PER_THREAD) {
        if (!LISTED(live_streams, *stream))
            double_violation("stream %p does not exist", (void *)*stream);
        REQUIRE(LISTED(live_streams, *stream), INVALID_HANDLE);
        return CUDA_SUCCESS;
    }
    REQUIRE(current(), INVALID_CONTEXT);
    CUstream *kept = *stream == CU_STREAM_PER_THREAD ? &own[current()->device] : &current()->legacy;
    *stream = *kept = *kept ? *kept : new_stream(true);
    return CUDA_SUCCESS;
}

void enqueue(CUstream stream, struct work work) {
    work.order = ++last_order;
    struct work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = kept;
    stream->last = kept;
}

static bool has_work(CUstream stream, uint64_t order) {
    return stream->first && stream->first->order <= order;
}

/* The legacy stream and the other blocking ones wait for each other's earlier work. */
static CUstream in_the_way(CUstream stream, uint64_t order) {
    CUstream legacy = stream->context->legacy;
    for (CUstream other = streams; stream->blocking && other; other = other->next)
        if (other != stream && other->blocking && other->context == stream->context &&
            (stream == legacy || other == legacy) && has_work(other, order))
            return other;
    return NULL;
}

static void run(CUstream stream, uint64_t order) {
    while (has_work(stream, order)) {
        struct work *work = stream->first;
        stream->first = work->next;
        for (CUstream other; (other = in_the_way(stream, work->order));)
            run(other, work->order);
        if (work->awaited)
            run(work->awaited, work->until);
        else if (work->width)
            perform(work);
        free(work->staged);
        free(work);
    }
}

CUresult drain(CUstream stream) {
    enqueue(stream, (struct work){0});
    run(stream, last_order);
    double_add("syncs", 1);
    return sticky;
}

/* Copies or fills, as opposed to the marks that events leave. */
static bool has_real_work(CUstream stream, uint64_t order) {
    struct work *work = stream->first;
    for (; work && work->order <= order; work = work->next)
        if (work->width || (work->awaited && has_real_work(work->awaited, work->until)))
            return true;
    return false;
}

static bool is_busy(CUstream stream) {
    bool busy = has_real_work(stream, last_order);
    CUstream legacy = stream->context->legacy;
    for (CUstream other = streams; stream->blocking && other && !busy; other = other->next)
        busy = other->blocking && other->context == stream->context &&
               (stream == legacy || other == legacy) && has_real_work(other, last_order);
    return busy;
}

static bool is_stalled(void) {
    bool busy = false;
    for (CUstream stream = streams; stream && !busy; stream = stream->next)
        busy = stream->context == current() && has_real_work(stream, last_order);
    return busy && double_switch("STALL", 0);
}

/* The driver makes some calls wait for the device, but promises none of that. So they are held up
   by work that stalls, and yet make no work run. */
void wait_for_device(void) {
    double_add("device_waits", 1);
    while (is_stalled())
        pause_unlocked();
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(CONTEXT);
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = new_stream(!flags);
    insert(&live_streams, (struct range){.base = (CUdeviceptr)*stream, .size = 1});
    double_add("streams", 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER(INIT);
    REQUIRE(LISTED(live_streams, stream), INVALID_HANDLE);
    erase(&live_streams, LISTED(live_streams, stream));
    double_add("streams", -1);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(INIT);
    TRY(resolve(&stream));
    TRY(is_captured(stream) ? spoil_capture() : check_capture());
    return drain(stream);
}

/* Work takes a few polls to finish, and for ever while the switch `stall` is set. */
CUresult cuStreamQuery(CUstream stream) {
    ENTER(INIT);
    TRY(resolve(&stream));
    TRY(is_captured(stream) ? spoil_capture() : check_capture());
    if (!is_busy(stream))
        return sticky;
    REQUIRE(!double_switch("STALL", 0) && ++stream->polls % 4 == 0, NOT_READY);
    return drain(stream);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER(INIT);
    TRY(resolve(&stream));
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER(CONTEXT);
    TRY(spoil_capture());
    wait_for_device();
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == current())
            run(stream, last_order);
    double_add("syncs", 1);
    return sticky;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(CONTEXT);
    REQUIRE(flags < CU_EVENT_INTERPROCESS, NOT_SUPPORTED);
    *event = calloc(1, sizeof **event);
    (*event)->context = current();
    insert(&live_events, (struct range){.base = (CUdeviceptr)*event, .size = 1});
    double_add("events", 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER(INIT);
    REQUIRE(LISTED(live_events, event), INVALID_HANDLE);
    erase(&live_events, LISTED(live_events, event));
    free(event);
    double_add("events", -1);
    return CUDA_SUCCESS;
}

static CUresult record_event(CUevent event, CUstream stream) {
    bool busy = is_busy(stream);
    enqueue(stream, (struct work){0});
    *event = (struct CUevent_st){event->context, stream, last_order, busy ? 0 : -1};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    REQUIRE(LISTED(live_events, event) && event->context == stream->context, INVALID_HANDLE);
    return record_event(event, stream);
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    ENTER(CONTEXT);
    REQUIRE(LISTED(live_events, event) && event->context == context, INVALID_HANDLE);
    TRY(spoil_capture());
    double_add("device_waits", 1);
    CUstream all = context->all = context->all ? context->all : new_stream(false);
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context && stream != all && stream->first)
            enqueue(all, (struct work){.awaited = stream, .until = last_order});
    return record_event(event, all);
}

static CUresult complete(CUevent event) {
    if (event->stream) {
        run(event->stream, event->order);
        double_add("syncs", 1);
    }
    event->stream = NULL;
    return sticky;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(INIT);
    TRY(check_capture());
    REQUIRE(LISTED(live_events, event), INVALID_HANDLE);
    if (event->stream && event->polls >= 0 && has_work(event->stream, event->order))
        REQUIRE(!double_switch("STALL", 0) && ++event->polls > 2, NOT_READY);
    return complete(event);
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(INIT);
    TRY(check_capture());
    REQUIRE(LISTED(live_events, event), INVALID_HANDLE);
    return complete(event);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    REQUIRE(LISTED(live_events, event), INVALID_HANDLE);
    REQUIRE(!flags, INVALID_VALUE);
    enqueue(stream, (struct work){.awaited = event->stream, .until = event->order});
    return CUDA_SUCCESS;
}
