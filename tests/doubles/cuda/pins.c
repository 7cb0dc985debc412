/* Pinned host memory. */
#include "double.h"

static CUresult check_mapping(char *start, size_t size, bool writable) {
    char *low = start - (uintptr_t)start % PAGE;
    int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    REQUIRE(!madvise(low, start + size - low, advice), INVALID_VALUE);
    return CUDA_SUCCESS;
}

static size_t pinned;

/* The driver keeps the old pages when pinned memory is unmapped and its addresses are used again.
   To see that, the switch `watch_pins` locks pinned pages: new ones are not locked. */
bool has_other_pages(struct range *range, CUdeviceptr address) {
    return range->watched && !msync((void *)(address - address % PAGE), 1, MS_INVALIDATE);
}

static CUresult count_pin(size_t size) {
    REQUIRE(pinned + size <= (size_t)double_switch("PINNABLE", INT64_MAX), OUT_OF_MEMORY);
    pinned += size;
    double_add("pins", 1);
    return CUDA_SUCCESS;
}

static void drop_pin(struct range *range) {
    pinned -= range->size;
    double_add("pins", -1);
    erase(&known, range);
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
    ENTER(CONTEXT);
    TRY(check_capture());
    CUdeviceptr base = (CUdeviceptr)start;
    bool writable = !(flags & CU_MEMHOSTREGISTER_READ_ONLY);
    REQUIRE(size && flags < 16 && !IS_DEVICE_ADDRESS(base), INVALID_VALUE);
    REQUIRE(writable || !double_switch("NO_READ_ONLY_PINS", 0), NOT_SUPPORTED);
    struct range *other = overlapping(&known, base, size);
    REQUIRE(!other || other->kind == REGISTERED, INVALID_VALUE);
    if (double_switch("PINS_CONFLICT_BY_PAGE", 0))
        other = overlapping(&known, base - base % PAGE, ROUND_UP(base % PAGE + size, PAGE));
    REQUIRE(!other, HOST_MEMORY_ALREADY_REGISTERED);
    TRY(check_mapping(start, size, writable));
    TRY(count_pin(size));
    struct range *range = record(REGISTERED, base, size, start);
    range->writers = writable ? ~0u : 0;
    range->watched = double_switch("WATCH_PINS", 0) && !mlock(start, size);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    ENTER(CONTEXT);
    TRY(check_capture());
    wait_for_device();
    struct range *range = FIND(start);
    REQUIRE(range, HOST_MEMORY_NOT_REGISTERED);
    REQUIRE(range->kind == REGISTERED && range->bytes == start, INVALID_VALUE);
    drop_pin(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    ENTER(CONTEXT);
    TRY(check_capture());
    REQUIRE(size && flags < 8, INVALID_VALUE);
    TRY(count_pin(size));
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    record(HOST_ALLOCATED, (CUdeviceptr)*start, size, memset(*start, JUNK, size));
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
    ENTER(CONTEXT);
    TRY(check_capture());
    wait_for_device();
    struct range *range = FIND(start);
    REQUIRE(range && range->kind == HOST_ALLOCATED && range->bytes == start, INVALID_VALUE);
    munmap(start, range->size);
    drop_pin(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *start, unsigned flags) {
    ENTER(CONTEXT);
    struct range *range = FIND(start);
    REQUIRE(range && IS_HOST(range) && !flags, INVALID_VALUE);
    *address = (CUdeviceptr)start;
    return CUDA_SUCCESS;
}
