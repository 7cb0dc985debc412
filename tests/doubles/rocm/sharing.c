/* IPC and dma-buf. An importer reaches the exporter's file through /proc. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

#define MAGIC 0x6d636f72

struct handle {
    uint64_t address;
    uint64_t serial; /* 0 unless handles are unique: a new allocation then has an old one's bytes */
    uint32_t pid, file, magic, zero;
};
_Static_assert(sizeof(struct handle) == sizeof(hsa_amd_ipc_memory_t), "a handle is 32 bytes");

static size_t bucket_of(uint64_t address) { return address / PAGE % BUCKETS; }

/* Follows a bucket's chain. Returns the offset of the link to the address's header, or -1. */
static off_t find_link(int file, uint64_t address, uint64_t *offset, struct header *header) {
    off_t link = bucket_of(address) * sizeof *buckets;
    while (pread(file, offset, sizeof *offset, link) == sizeof *offset && *offset &&
           pread(file, header, sizeof *header, *offset) == sizeof *header) {
        if (header->address == address)
            return link;
        link = *offset + offsetof(struct header, next);
    }
    return -1;
}

void withdraw(struct block *block) {
    struct header header;
    uint64_t offset;
    off_t link = find_link(memory_file, (uintptr_t)block->address, &offset, &header);
    if (link < 0 || pwrite(memory_file, &header.next, sizeof header.next, link) < 0)
        abort();
    header_of(block)->freed = 1;
}

static int open_file(unsigned pid, unsigned file) {
    char path[64], name[64] = "";
    snprintf(path, sizeof path, "/proc/%u/fd/%u", pid, file);
    if (readlink(path, name, sizeof name - 1) < 0 || !strstr(name, "memfd:rocm-double"))
        return -1;
    return open(path, O_RDWR | O_CLOEXEC);
}

#ifndef NO_IPC
hsa_status_t hsa_amd_ipc_memory_create(void *pointer, size_t size, hsa_amd_ipc_memory_t *out) {
    ENTER;
    struct block *block = find_block(pointer);
    if (!out || !block || block->address != pointer || block->size != size ||
        block->type != HSA_EXT_POINTER_TYPE_HSA || block->device == CPU ||
        double_switch("NO_IPC", 0))
        return INVALID_ARGUMENT;
    if (double_switch("NO_IPC_SOCKET", 0))
        return HSA_STATUS_ERROR;
    struct header *header = header_of(block);
    if (block->exported) {
        double_violation("%p is exported again, which can break a peer's attach", pointer);
    } else {
        uint64_t *bucket = &buckets[bucket_of((uintptr_t)pointer)];
        *header = (struct header){.address = (uintptr_t)pointer, .size = size, .next = *bucket,
                                  .serial = block->offset, .physical = physical_of(block->device)};
        __atomic_store_n(bucket, block->offset, __ATOMIC_RELEASE);
        block->exported = true;
    }
    uint64_t serial = double_switch("UNIQUE_HANDLES", 0) ? header->serial : 0;
    struct handle handle = {header->address, serial, getpid(), memory_file, MAGIC, 0};
    memcpy(out, &handle, sizeof handle);
    return 0;
}
#endif

static hsa_status_t attach(int file, struct handle handle, struct block block, void **pointer) {
    struct header header;
    if (find_link(file, handle.address, &block.offset, &header) < 0 ||
        (handle.serial && handle.serial != header.serial)) {
        if (double_switch("STALLING_ATTACH", 0))
            double_violation("an attach after the exporter's free, which can hang");
        return INVALID_ARGUMENT;
    }
    if (block.size > header.size && double_switch("SHORT_ATTACH", 0))
        block.claimed = block.size, block.size = header.size;
    if (block.size != header.size)
        return INVALID_ARGUMENT;
    block.device = header.physical - physical_of(0);
    if (block.device < 0 || block.device >= device_count())
        block.device = HIDDEN;
    unsigned peers = block.reach & ((1u << device_count()) - 1);
    if (block.device != HIDDEN)
        peers &= ~(1u << block.device);
    if (peers && double_switch("NO_PEER_ACCESS", 0))
        return OUT_OF_RESOURCES;
    block.span = ROUND_UP(block.size);
    if (!(block.address = fresh_addresses(block.span)))
        return OUT_OF_RESOURCES;
    char *mapped =
        mmap(NULL, PAGE + block.span, PROT_READ | PROT_WRITE, MAP_SHARED, file, block.offset);
    if (mapped == MAP_FAILED)
        return OUT_OF_RESOURCES;
    block.bytes = mapped + PAGE;
    header_of(&block)->importers++;
    double_add("mappings", 1);
    *pointer = add_block(block)->address;
    return 0;
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *given, size_t size,
                                       uint32_t count, const hsa_agent_t *agents, void **pointer) {
    ENTER;
    if (!given || !pointer)
        return INVALID_ARGUMENT;
    struct block block = {.size = size, .type = HSA_EXT_POINTER_TYPE_IPC};
    TRY(reach_of(count, agents, &block.reach));
    struct handle handle;
    memcpy(&handle, given, sizeof handle);
    if (handle.magic != MAGIC || handle.zero)
        return INVALID_ARGUMENT;
    if (handle.pid == (unsigned)getpid() && !double_switch("SELF_ATTACH", 0))
        return INVALID_ARGUMENT;
    if (double_switch("UNREACHABLE_EXPORTER", 0)) { /* the real runtime tries for 10 s */
        usleep(1600 * 1000);
        return INVALID_ARGUMENT;
    }
    int file = open_file(handle.pid, handle.file);
    if (file < 0)
        return INVALID_ARGUMENT;
    hsa_status_t status = attach(file, handle, block, pointer);
    close(file);
    return status;
}

hsa_status_t hsa_amd_ipc_memory_detach(void *pointer) {
    if (in_child())
        double_violation("a forked child detaches its parent's mapping");
    ENTER_RELEASE;
    struct block *block = find_block(pointer);
    if (!block || block->address != pointer || block->type != HSA_EXT_POINTER_TYPE_IPC)
        return INVALID_ARGUMENT;
    check_idle(block, "detached");
    remove_block(block);
    struct header *header = header_of(block);
    if (!--header->importers && header->freed)
        madvise(header, PAGE + block->span, MADV_REMOVE);
    munmap(header, PAGE + block->span);
    free(block);
    double_add("mappings", -1);
    return injected;
}

#ifndef NO_DMABUF
hsa_status_t hsa_amd_portable_export_dmabuf(
    const void *pointer, size_t size, int *fd, uint64_t *offset) {
    ENTER;
    if (!pointer || !size || !fd || !offset)
        return INVALID_ARGUMENT;
    struct block *block = find_block(pointer);
    size_t inner = block ? (size_t)((char *)pointer - block->address) : 0;
    if (!block || block->type != HSA_EXT_POINTER_TYPE_HSA || size > block->size - inner)
        return INVALID_ALLOCATION;
    if (block->device == CPU)
        return INVALID_AGENT;
    if (double_switch("NO_DMABUF", 0))
        return HSA_STATUS_ERROR;
    if ((*fd = open_file(getpid(), memory_file)) < 0)
        return OUT_OF_RESOURCES;
    *offset = block->offset + PAGE + inner;
    double_add("descriptors", 1);
    return 0;
}

hsa_status_t hsa_amd_portable_close_dmabuf(int fd) {
    ENTER_RELEASE;
    if (close(fd))
        return HSA_STATUS_ERROR_RESOURCE_FREE;
    double_add("descriptors", -1);
    return injected;
}
#endif
