/* Virtual memory management. A chunk is a file of its bytes, and then a trailer. */
#include "double.h"

#define MAGIC 0x63756461564d4d21
#define FD_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

struct trailer {
    uint64_t magic, physical;
};
struct chunk {
    int fd, physical, handles, maps;
    bool imported;
    size_t size;
    unsigned char *bytes;
};
static struct table reservations, chunks; /* a chunk is listed under its handle */

bool is_shareable(struct chunk *chunk) { return chunk->fd >= 0; }

static struct chunk *chunk_of(CUmemGenericAllocationHandle handle) {
    struct range *entry = overlapping(&chunks, handle, 1);
    return entry && entry->chunk->handles ? entry->chunk : NULL;
}

static CUmemGenericAllocationHandle adopt(int fd, int physical, size_t size, bool imported) {
    struct chunk *chunk = malloc(sizeof *chunk);
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    *chunk = (struct chunk){fd, physical, 1, 0, imported, size, bytes};
    double_add("handles", 1);
    return insert(&chunks, (struct range){(CUdeviceptr)chunk, 1, .chunk = chunk})->base;
}

static void collect(struct chunk *chunk) {
    if (chunk->handles || chunk->maps)
        return;
    if (!chunk->imported)
        refund(chunk->size);
    if (chunk->fd >= 0)
        close(chunk->fd);
    munmap(chunk->bytes, chunk->size);
    erase(&chunks, overlapping(&chunks, (CUdeviceptr)chunk, 1));
    free(chunk);
}

static CUresult check_location(CUmemLocation location) {
    REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    REQUIRE(0 <= location.id && location.id < device_count, INVALID_DEVICE);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER(INIT);
    REQUIRE(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, INVALID_VALUE);
    *granularity = GRANULE;
    return check_location(properties->location);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER(INIT);
    REQUIRE(size && size % GRANULE == 0 && !flags, INVALID_VALUE);
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    TRY(check_location(properties->location));
    TRY(charge(size));
    struct trailer trailer = {MAGIC, first_device + properties->location.id};
    int fd = memfd_create("cuda-chunk", MFD_CLOEXEC);
    if (pwrite(fd, &trailer, sizeof trailer, size) < 0) {
        close(fd);
        refund(size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *handle = adopt(fd, trailer.physical, size, false);
    if (!(properties->requestedHandleTypes & FD_TYPE)) {
        close(fd);
        chunk_of(*handle)->fd = -1;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(INIT);
    struct chunk *chunk = chunk_of(handle);
    REQUIRE(chunk, INVALID_VALUE);
    chunk->handles--;
    double_add("handles", -1);
    collect(chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(INIT);
    struct range *range = FIND(address);
    REQUIRE(range && range->chunk, INVALID_VALUE);
    range->chunk->handles++;
    double_add("handles", 1);
    *handle = (CUdeviceptr)range->chunk;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER(INIT);
    struct chunk *chunk = chunk_of(handle);
    REQUIRE(chunk && is_shareable(chunk) && type == FD_TYPE && !flags, INVALID_VALUE);
    int fd = dup(chunk->fd); /* nothing promises that it closes on exec */
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    *(int *)out = fd;
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *given,
                                        CUmemAllocationHandleType type) {
    ENTER(INIT);
    int fd = (intptr_t)given;
    struct stat status;
    struct trailer trailer = {0};
    REQUIRE(type == FD_TYPE && fd == (intptr_t)given && !fstat(fd, &status), INVALID_VALUE);
    off_t size = status.st_size - sizeof trailer;
    REQUIRE(pread(fd, &trailer, sizeof trailer, size) > 0 && trailer.magic == MAGIC, INVALID_VALUE);
    REQUIRE(trailer.physical - first_device < (uint64_t)device_count, INVALID_DEVICE);
    REQUIRE((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) >= 0, OPERATING_SYSTEM);
    *handle = adopt(fd, trailer.physical, size, true);
    close(fd);
    chunk_of(*handle)->fd = -1;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER(INIT);
    REQUIRE(size && size % GRANULE == 0 && hint % PAGE == 0 && !flags, INVALID_VALUE);
    REQUIRE(!(alignment & (alignment - 1)), INVALID_VALUE);
    CUdeviceptr base = take_addresses(MAPPED, size, alignment > GRANULE ? alignment : GRANULE);
    REQUIRE(base, OUT_OF_MEMORY);
    *address = insert(&reservations, (struct range){.base = base, .size = size})->base;
    double_add("reservations", 1);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER(INIT);
    struct range *range = overlapping(&reservations, address, 1);
    REQUIRE(range && range->base == address && range->size == size, INVALID_VALUE);
    REQUIRE(!overlapping(&known, address, size), INVALID_VALUE);
    erase(&reservations, range);
    return_addresses(MAPPED, address, size);
    double_add("reservations", -1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER(INIT);
    struct chunk *chunk = chunk_of(handle);
    struct range *reservation = overlapping(&reservations, address, 1);
    REQUIRE(chunk && reservation && !flags && address % GRANULE == 0, INVALID_VALUE);
    REQUIRE(size <= chunk->size && !overlapping(&known, address, size), INVALID_VALUE);
    REQUIRE(address + size <= reservation->base + reservation->size, INVALID_VALUE);
    REQUIRE(!offset && size == chunk->size, NOT_SUPPORTED);
    struct range *range = record(CHUNK, address, size, chunk->bytes);
    range->chunk = chunk;
    range->reservation = reservation;
    range->physical = chunk->physical;
    range->context = NULL;
    range->readers = range->writers = 0;
    chunk->maps++;
    double_add("mappings", chunk->imported);
    return CUDA_SUCCESS;
}

static CUresult check_whole_chunks(CUdeviceptr address, size_t size) {
    REQUIRE(size, INVALID_VALUE);
    for (CUdeviceptr end = address + size; address < end; address += FIND(address)->size) {
        struct range *range = FIND(address);
        REQUIRE(range && range->chunk && range->base == address, INVALID_VALUE);
        REQUIRE(range->size <= end - address, INVALID_VALUE);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER(INIT);
    TRY(check_whole_chunks(address, size));
    for (struct range *range; (range = overlapping(&known, address, size)); erase(&known, range)) {
        range->chunk->maps--;
        double_add("mappings", -range->chunk->imported);
        collect(range->chunk);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER(INIT);
    TRY(check_whole_chunks(address, size));
    for (; count--; access++) {
        TRY(check_location(access->location));
        unsigned bit = 1u << access->location.id;
        for (CUdeviceptr at = address; at < address + size; at += FIND(at)->size) {
            struct range *range = FIND(at);
            REQUIRE(!reach(access->location.id, range->physical), INVALID_DEVICE);
            range->readers = access->flags & 1 ? range->readers | bit : range->readers & ~bit;
            range->writers = access->flags & 2 ? range->writers | bit : range->writers & ~bit;
        }
    }
    return CUDA_SUCCESS;
}
