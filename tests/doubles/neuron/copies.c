/* Copies, which are all complete on return. */
#include <string.h>

#include "double.h"

void scramble(void *target, const void *source, size_t size) {
    unsigned char *to = target;
    const unsigned char *from = source;
    size_t at = 0;
    for (uint64_t word; size - at >= sizeof word; at += sizeof word) {
        memcpy(&word, from + at, sizeof word);
        word ^= UINT64_C(0xa5a5a5a5a5a5a5a5);
        memcpy(to + at, &word, sizeof word);
    }
    for (; at < size; at++)
        to[at] = from[at] ^ 0xa5;
}

static int check(const char *call, const Tensor *tensor, size_t offset, size_t size) {
    if (!is_live(tensor, call))
        return INVALID_HANDLE;
    if (size && offset <= tensor->size && size <= tensor->size - offset)
        return SUCCESS;
    double_violation("%s of %zu bytes at %zu in a tensor of %zu", call, size, offset, tensor->size);
    return INVALID;
}

static int copied(const char *gauge, size_t size) {
    double_add("copies", 1);
    if (gauge)
        double_add(gauge, size);
    return leave(SUCCESS);
}

int nrt_tensor_read(const Tensor *tensor, void *buffer, size_t offset, size_t size) {
    int status = enter(__func__);
    if (status || (status = check(__func__, tensor, offset, size)))
        return leave(status);
    scramble(buffer, tensor->bytes + offset, size);
    return copied("downloaded", size);
}

int nrt_tensor_write(Tensor *tensor, const void *buffer, size_t offset, size_t size) {
    int status = enter(__func__);
    if (status || (status = check(__func__, tensor, offset, size)))
        return leave(status);
    scramble(tensor->bytes + offset, buffer, size);
    return copied("uploaded", size);
}

#ifndef INCOMPLETE
int nrt_tensor_copy(const Tensor *source, size_t from, Tensor *target, size_t to, size_t size) {
    int status = enter(__func__);
    if (status || (status = check(__func__, source, from, size)) ||
        (status = check(__func__, target, to, size)))
        return leave(status);
    if (source->core >= 0 && target->core >= 0 && source->core != target->core)
        return leave(INVALID);
    if (source == target && from < to + size && to < from + size)
        double_violation("nrt_tensor_copy between ranges that overlap");
    memmove(target->bytes + to, source->bytes + from, size);
    return copied(NULL, size);
}
#endif

#if DMABUF_FORMS
typedef struct {
    const Tensor *tensor;
    const struct op {
        uint64_t offset, size;
        void *buffer;
    } *ops;
    uint32_t count;
} Batch;

static int copy_batches(const char *call, const Batch *batches, uint64_t count, bool writes) {
    int status = enter(call);
    for (const Batch *batch = batches; batch < batches + count && !status; batch++)
        for (const struct op *op = batch->ops; op < batch->ops + batch->count; op++) {
            if ((status = check(call, batch->tensor, op->offset, op->size)))
                break;
            void *bytes = batch->tensor->bytes + op->offset;
            scramble(writes ? bytes : op->buffer, writes ? op->buffer : bytes, op->size);
            double_add("copies", 1);
            double_add(writes ? "uploaded" : "downloaded", op->size);
        }
    return leave(status);
}

int nrt_tensor_read_batch(const Batch *batches, uint64_t count, bool unsafe) {
    return unsafe ? INVALID : copy_batches(__func__, batches, count, false);
}

int nrt_tensor_write_batch(const Batch *batches, uint64_t count, bool unsafe) {
    return unsafe ? INVALID : copy_batches(__func__, batches, count, true);
}

int nrt_memcpy_to_device(void *target, const void *source, size_t size) {
    int status = enter(__func__);
    if (status)
        return leave(status);
    Tensor *tensor = tensor_at((uintptr_t)target, size);
    if (!tensor) {
        double_violation("nrt_memcpy_to_device of %zu bytes at %p, in no tensor", size, target);
        return leave(INVALID);
    }
    scramble(tensor->bytes + ((uintptr_t)target - tensor->address), source, size);
    return copied("uploaded", size);
}
#endif
