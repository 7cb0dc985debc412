/* Copies and fills: checked when they are queued, and again when they run. */
#include "double.h"

#define MOST_STAGED (64 << 10)
#define HOST CU_MEMORYTYPE_HOST
#define DEVICE CU_MEMORYTYPE_DEVICE

static CUresult check(struct side *side, CUmemorytype type, struct work *work) {
    CUdeviceptr address = side->address;
    size_t size = side->pitch * (work->height - 1) + work->width;
    struct range *first = overlapping(&known, address, size);
    REQUIRE(address && address + size > address, INVALID_VALUE);
    if (type == HOST && IS_DEVICE_ADDRESS(address)) {
        double_violation("%#llx is a device address, and is given as the host's", address);
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (type == HOST && !first)
        return CUDA_SUCCESS;
    REQUIRE(first, INVALID_VALUE);
    side->id = first->id;
    /* Only the chunks of one reservation may be spanned. */
    for (CUdeviceptr at = address; at < address + size;) {
        struct range *range = FIND(at);
        REQUIRE(range && range->reservation == first->reservation, INVALID_VALUE);
        REQUIRE(range == first || range->chunk, INVALID_VALUE);
        unsigned allowed = side == &work->target ? range->writers : range->readers;
        REQUIRE(allowed >> current()->device & 1, INVALID_VALUE);
        at = range->base + range->size;
    }
    return CUDA_SUCCESS;
}

static bool is_intact(struct side *side) {
    struct range *range = FIND(side->address);
    if (side->id && (!range || range->id != side->id)) {
        double_violation("%#llx was freed or unpinned before its copy ran", side->address);
        sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    } else if (side->id && is_stale(range) && !double_switch("ALLOW_STALE_READS", 0)) {
        double_violation("a copy went through %#llx, which its exporter has freed", side->address);
    } else if (side->id && has_other_pages(range, side->address)) {
        double_violation("a copy went through a pin whose pages have left %#llx", side->address);
    }
    return !sticky;
}

/* Where the bytes are kept. Cuts `size` to what is contiguous there. */
static unsigned char *locate(CUdeviceptr address, size_t *size, unsigned char *mask) {
    if (!IS_DEVICE_ADDRESS(address))
        return (unsigned char *)address;
    struct range *range = FIND(address);
    if (!range)
        return NULL;
    size_t left = range->base + range->size - address;
    *size = left < *size ? left : *size;
    *mask ^= JUNK;
    return range->bytes + (address - range->base);
}

static void transcribe(unsigned char *target, unsigned char *source, size_t size,
                       unsigned char mask) {
    for (size_t index = 0; index < size; index++)
        target[index] = source[index] ^ mask;
}

void perform(struct work *work) {
    if (work->task && !is_task_intact(work))
        return;
    if (!is_intact(&work->target) || !is_intact(&work->source))
        return;
    for (size_t row = 0; row < work->height; row++) {
        for (size_t done = 0, size; (size = work->width - done); done += size) {
            unsigned char mask = work->byte, *source = NULL;
            unsigned char *target =
                locate(work->target.address + row * work->target.pitch + done, &size, &mask);
            if (work->source.address)
                source =
                    locate(work->source.address + row * work->source.pitch + done, &size, &mask);
            if (!target || (work->source.address && !source)) {
                double_violation("a chunk was unmapped before its copy ran");
                sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
                return;
            }
            if (source)
                transcribe(target, source, size, mask);
            else
                memset(target, mask, size);
        }
    }
}

static CUresult submit(struct work work, CUmemorytype to, CUmemorytype from, CUstream stream,
                       bool blocking) {
    size_t size = work.width * work.height;
    TRY(resolve(&stream));
    if (!size)
        return CUDA_SUCCESS;
    TRY(check(&work.target, to, &work));
    TRY(check(&work.source, from, &work));
    double_add("copies", 1);
    if (to != from) {
        struct range *host = FIND(to == HOST ? work.target.address : work.source.address);
        double_add(to == HOST ? "downloaded" : "uploaded", size);
        double_add("in_place", host && host->kind == REGISTERED ? size : 0);
    }
    /* A blocking upload of a little pageable memory returns once the source has been read. */
    if (blocking && from == HOST && !work.source.id && size <= MOST_STAGED) {
        work.staged = memcpy(malloc(size), (void *)work.source.address, size);
        work.source.address = (CUdeviceptr)work.staged;
    }
    enqueue(stream, work);
    return blocking && to != from && !work.staged ? drain(stream) : CUDA_SUCCESS;
}

#define LINE(to, from, size) \
    (struct work){.target.address = (CUdeviceptr)(to), .source.address = (CUdeviceptr)(from), \
                  .width = size, .height = 1}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), DEVICE, HOST, NULL, true);
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), HOST, DEVICE, NULL, true);
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t size) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), DEVICE, DEVICE, NULL, true);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), DEVICE, HOST, stream, false);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), HOST, DEVICE, stream, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    ENTER(CONTEXT);
    return submit(LINE(target, source, size), DEVICE, DEVICE, stream, false);
}

static CUresult side_of(struct side *side, CUmemorytype type, const void *host, CUdeviceptr device,
                        size_t x, size_t y, size_t pitch, size_t width) {
    REQUIRE(type == HOST || type == DEVICE, INVALID_VALUE);
    REQUIRE(x + width <= pitch && pitch <= (size_t)double_switch("MAX_PITCH", INT32_MAX),
            INVALID_VALUE);
    *side = (struct side){(type == HOST ? (CUdeviceptr)host : device) + y * pitch + x, pitch, 0};
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    ENTER(CONTEXT);
    struct work work = {.width = copy->WidthInBytes, .height = copy->Height};
    TRY(side_of(&work.target, copy->dstMemoryType, copy->dstHost, copy->dstDevice,
                copy->dstXInBytes, copy->dstY, copy->dstPitch, work.width));
    TRY(side_of(&work.source, copy->srcMemoryType, copy->srcHost, copy->srcDevice,
                copy->srcXInBytes, copy->srcY, copy->srcPitch, work.width));
    /* Within a device, only pitches that cuMemAllocPitch could give are sure to work. */
    if (copy->dstMemoryType == copy->srcMemoryType && double_switch("STRICT_PITCHES", 0))
        REQUIRE((copy->dstPitch | copy->srcPitch) % 512 == 0, INVALID_VALUE);
    return submit(work, copy->dstMemoryType, copy->srcMemoryType, stream, false);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t size, CUstream stream) {
    ENTER(CONTEXT);
    struct work work = LINE(target, 0, size);
    work.byte = byte;
    TRY(resolve(&stream));
    TRY(check(&work.target, DEVICE, &work));
    enqueue(stream, work);
    return CUDA_SUCCESS;
}

/* For GDRCopy's double. */

uint64_t double_buffer_id(CUdeviceptr address, bool *is_plain) {
    __attribute__((cleanup(leave))) bool locked = false;
    if (enter(__func__, INIT, &locked) || !FIND(address))
        return 0;
    *is_plain = FIND(address)->kind == PLAIN;
    return FIND(address)->id;
}

CUresult double_store(CUdeviceptr address, unsigned char *bytes, size_t size) {
    ENTER(INIT);
    unsigned char mask = 0;
    unsigned char *target = locate(address, &size, &mask);
    transcribe(target, bytes, size, mask);
    return CUDA_SUCCESS;
}
