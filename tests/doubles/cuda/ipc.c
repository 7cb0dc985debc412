/* Classic IPC. An importer maps the exporter's heap, which it reaches through /proc. */
#include "double.h"

#define MAGIC 0x6375646149504321

struct handle {
    uint64_t magic, inode, slot, id;
    int pid, fd;
};
struct exporter {
    uint64_t inode;
    struct heap *heap;
    struct table mapped[MOST_DEVICES]; /* by the exporter's addresses; `reservation` is ours */
    int users;
    struct exporter *next;
};
struct import {
    struct exporter *exporter;
    struct range *remote;
    uint64_t id;
    int opens;
};
static struct exporter *exporters;

static uint64_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address) {
    static size_t slots;
    ENTER(CONTEXT);
    struct range *range = FIND(address);
    REQUIRE(!double_switch("NO_IPC", 0), NOT_SUPPORTED);
    REQUIRE(range && range->kind == PLAIN, INVALID_VALUE);
    if (!range->export) {
        REQUIRE(slots < MOST_EXPORTS, OUT_OF_MEMORY);
        range->export = &heap->exports[slots++];
        *range->export = (struct export){
            range->id, 0, range->physical, range->base, range->size, range->base - first_address};
    }
    struct handle handle = {
        MAGIC, inode_of(heap_fd), range->export - heap->exports, range->id, getpid(), heap_fd};
    memcpy(memset(out, 0, sizeof *out), &handle, sizeof handle);
    return CUDA_SUCCESS;
}

void withdraw(struct range *range) {
    if (range->export) {
        range->export->id = 0;
        double_add("freed_while_mapped", range->export->importers > 0);
    }
}

bool is_stale(struct range *range) {
    return range->import && range->export->id != range->import->id;
}

static struct exporter *attach(struct handle *handle) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    if (stat(path, &status) || status.st_ino != handle->inode || status.st_size != sizeof *heap)
        return NULL;
    struct exporter *exporter = exporters;
    while (exporter && exporter->inode != handle->inode)
        exporter = exporter->next;
    if (!exporter) {
        exporter = malloc(sizeof *exporter);
        *exporter = (struct exporter){.inode = handle->inode, .next = exporters};
        exporters = exporter;
    }
    if (!exporter->users) {
        int fd = open(path, O_RDWR | O_CLOEXEC);
        exporter->heap = mmap(NULL, sizeof *heap, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
        if (exporter->heap == MAP_FAILED)
            return NULL;
        madvise(exporter->heap, sizeof *heap, MADV_DONTDUMP);
    }
    exporter->users++;
    return exporter;
}

static void detach(struct exporter *exporter) {
    if (!--exporter->users)
        munmap(exporter->heap, sizeof *heap);
}

static CUresult map(CUdeviceptr *address, struct exporter *exporter, struct handle *handle) {
    struct export *export = &exporter->heap->exports[handle->slot];
    struct table *mapped = &exporter->mapped[current()->device];
    REQUIRE(handle->id && export->id == handle->id, INVALID_HANDLE);
    TRY(reach(current()->device, export->physical));
    struct range *range = NULL, *remote;
    /* Stale mappings may overlap the new one, where the switch allows them to stay. */
    while ((remote = overlapping(mapped, export->base, export->size))) {
        struct import *import = remote->reservation->import;
        if (import->id == handle->id) {
            REQUIRE(!double_switch("NO_REOPEN", 0), ALREADY_MAPPED);
            range = remote->reservation;
            break;
        }
        REQUIRE(double_switch("OPEN_OVER_STALE", 0), ALREADY_MAPPED);
        import->remote = NULL;
        erase(mapped, remote);
    }
    if (!range) {
        CUdeviceptr base = take_addresses(MAPPED, ROUND_UP(export->size, PAGE), PAGE);
        REQUIRE(base, OUT_OF_MEMORY);
        range = record(IMPORTED, base, export->size, exporter->heap->bytes + export->offset);
        range->physical = export->physical;
        range->export = export;
        range->readers = range->writers = 1u << current()->device;
        remote = insert(mapped, (struct range){export->base, export->size, .reservation = range});
        range->import = malloc(sizeof *range->import);
        *range->import = (struct import){exporter, remote, handle->id, 0};
        export->importers++;
    }
    range->import->opens++;
    double_add("mappings", 1);
    *address = range->base;
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle given, unsigned flags) {
    ENTER(CONTEXT);
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(!double_switch("NO_IPC", 0), NOT_SUPPORTED);
    REQUIRE(handle.magic == MAGIC && handle.slot < MOST_EXPORTS, INVALID_VALUE);
    REQUIRE(handle.inode != inode_of(heap_fd), INVALID_CONTEXT);
    struct exporter *exporter = attach(&handle);
    if (!exporter)
        return double_switch("DEAD_STATUS", CUDA_ERROR_INVALID_HANDLE);
    CUresult status = map(address, exporter, &handle);
    if (status)
        detach(exporter);
    return status;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(CONTEXT);
    wait_for_device();
    struct range *range = FIND(address);
    REQUIRE(range && range->kind == IMPORTED && range->base == address, INVALID_VALUE);
    REQUIRE(range->context == current(), INVALID_CONTEXT);
    struct import *import = range->import;
    struct exporter *exporter = import->exporter;
    if (!--import->opens) {
        range->export->importers--;
        if (import->remote)
            erase(&exporter->mapped[current()->device], import->remote);
        return_addresses(MAPPED, address, ROUND_UP(range->size, PAGE));
        erase(&known, range);
        free(import);
    }
    detach(exporter);
    double_add("mappings", -1);
    return CUDA_SUCCESS;
}
