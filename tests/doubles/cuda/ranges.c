/* Sorted tables of ranges, and what the driver tells about a pointer. */
#include "double.h"

struct table known;

static size_t first_ending_after(struct table *table, CUdeviceptr address) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->at[middle]->base + table->at[middle]->size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct range *overlapping(struct table *table, CUdeviceptr base, size_t size) {
    size_t index = first_ending_after(table, base);
    return index < table->count && table->at[index]->base < base + size ? table->at[index] : NULL;
}

struct range *insert(struct table *table, struct range range) {
    size_t index = first_ending_after(table, range.base);
    table->at = realloc(table->at, ROUND_UP(table->count + 1, 1024) * sizeof *table->at);
    memmove(table->at + index + 1, table->at + index, (table->count++ - index) * sizeof *table->at);
    return table->at[index] = memcpy(malloc(sizeof range), &range, sizeof range);
}

void erase(struct table *table, struct range *range) {
    size_t index = first_ending_after(table, range->base);
    memmove(table->at + index, table->at + index + 1, (--table->count - index) * sizeof *table->at);
    free(range);
}

struct range *record(enum kind kind, CUdeviceptr base, size_t size, void *bytes) {
    static uint64_t last_id; /* the same ids occur in every process */
    return insert(&known, (struct range){
        .base = base, .size = size, .kind = kind, .id = ++last_id, .bytes = bytes,
        .context = current(), .physical = current() ? first_device + current()->device : 0,
        .readers = ~0u, .writers = ~0u,
    });
}

/* Writes only as many bytes as the attribute has. Unknown memory gives empty values. */
static CUresult describe(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    struct range *range = FIND(address);
    struct range *whole = range && range->reservation ? range->reservation : range;
#define ANSWER(name, type, value, otherwise) \
    case CU_POINTER_ATTRIBUTE_##name: \
        *(type *)out = range ? (value) : (otherwise); \
        return CUDA_SUCCESS
    switch (attribute) {
        ANSWER(CONTEXT, CUcontext, range->context, NULL);
        ANSWER(MEMORY_TYPE, unsigned,
               IS_HOST(range) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, 0);
        ANSWER(DEVICE_POINTER, CUdeviceptr, address, 0);
        ANSWER(BUFFER_ID, uint64_t,
               range->chunk && double_switch("NO_CHUNK_IDS", 0) ? 0 : range->id, 0);
        ANSWER(IS_MANAGED, unsigned, range->kind == MANAGED, 0);
        ANSWER(DEVICE_ORDINAL, int, range->physical - first_device, CU_DEVICE_INVALID);
        ANSWER(IS_LEGACY_CUDA_IPC_CAPABLE, int,
               (range->kind == PLAIN || range->kind == IMPORTED) && !double_switch("NO_IPC", 0), 0);
        ANSWER(RANGE_START_ADDR, CUdeviceptr, whole->base, 0);
        ANSWER(RANGE_SIZE, size_t, whole->size, 0);
        ANSWER(MAPPED, int, 1, 0);
        ANSWER(ALLOWED_HANDLE_TYPES, unsigned, range->chunk && is_shareable(range->chunk), 0);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(INIT);
    REQUIRE(FIND(address), INVALID_VALUE);
    return describe(out, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out,
                                CUdeviceptr address) {
    ENTER(INIT);
    for (unsigned index = 0; index < count; index++)
        TRY(describe(out[index], attributes[index], address));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct range *range = FIND(address);
    REQUIRE(range && range->readers, NOT_FOUND); /* a chunk is found once it can be accessed */
    if (base)
        *base = range->base;
    if (size)
        *size = range->size;
    return CUDA_SUCCESS;
}
