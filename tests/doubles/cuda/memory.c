/* Device allocations: plain, stream-ordered and managed. */
#include "double.h"

#define UNIT 512

struct heap *heap;
int heap_fd;
static size_t used;

bool start_heap(void) {
    heap_fd = memfd_create("cuda-heap", MFD_CLOEXEC);
    if (heap_fd < 0 || ftruncate(heap_fd, sizeof *heap))
        return false;
    heap = mmap(NULL, sizeof *heap, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, heap_fd, 0);
    return heap != MAP_FAILED && !madvise(heap, sizeof *heap, MADV_DONTDUMP);
}

size_t capacity(void) { return double_switch("MEMORY", 16L << 30); }

CUresult charge(size_t size) {
    REQUIRE(size <= capacity() && used <= capacity() - size, OUT_OF_MEMORY);
    used += size;
    double_add("allocations", 1);
    double_add("bytes", size);
    return CUDA_SUCCESS;
}

void refund(size_t size) {
    used -= size;
    double_add("allocations", -1);
    double_add("bytes", -size);
}

static CUresult allocate(enum kind kind, CUdeviceptr *address, size_t size) {
    REQUIRE(address && size, INVALID_VALUE);
    TRY(check_capture());
    TRY(charge(size));
    CUdeviceptr base = take_addresses(OWN, ROUND_UP(size, UNIT), size < GRANULE ? UNIT : GRANULE);
    if (!base) {
        refund(size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *address = record(kind, base, size, heap->bytes + (base - first_address))->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ENTER(CONTEXT);
    return allocate(PLAIN, address, size);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    return allocate(POOLED, address, size);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    ENTER(CONTEXT);
    REQUIRE(size && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST), INVALID_VALUE);
    TRY(charge(size));
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = record(MANAGED, (CUdeviceptr)bytes, size, memset(bytes, JUNK, size))->base;
    return CUDA_SUCCESS;
}

static void spoil(unsigned char *bytes, size_t size) {
    size_t pages = (uintptr_t)bytes % PAGE ? 0 : size - size % PAGE;
    madvise(bytes, pages, MADV_REMOVE);
    memset(bytes + pages, 0, size - pages);
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    ENTER(CONTEXT);
    *free = (*total = capacity()) - used;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(CONTEXT);
    TRY(check_capture());
    wait_for_device();
    struct range *range = FIND(address);
    REQUIRE(range && range->base == address && range->kind <= MANAGED, INVALID_VALUE);
    withdraw(range);
    if (range->kind == MANAGED) {
        munmap(range->bytes, range->size);
    } else {
        spoil(range->bytes, range->size);
        return_addresses(OWN, address, ROUND_UP(range->size, UNIT));
    }
    refund(range->size);
    erase(&known, range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *out, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags) {
    ENTER(CONTEXT);
    REQUIRE(!double_switch("NO_DMABUF", 0) && !flags, NOT_SUPPORTED);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, INVALID_VALUE);
    REQUIRE(size && address % PAGE == 0 && size % PAGE == 0, INVALID_VALUE);
    for (size_t offset = 0; offset < size;) {
        struct range *range = overlapping(&known, address + offset, PAGE);
        REQUIRE(range && (range->kind == PLAIN || range->kind == CHUNK), INVALID_VALUE);
        offset = ROUND_UP(range->base + range->size, PAGE) - address;
    }
    /* The file has the size of the range, but not its bytes. */
    int fd = memfd_create("cuda-dmabuf", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && !ftruncate(fd, size), OPERATING_SYSTEM);
    *(int *)out = fd;
    return CUDA_SUCCESS;
}
