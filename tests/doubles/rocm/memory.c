/* Allocations. A device's addresses fault on the CPU; its bytes lie in one sparse file. */
#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

#define SPACE (1ul << 41)
#define JUNK (64ul << 10) /* at each end, so that large allocations cost no RAM */

int memory_file = -1;
uint64_t *buckets;
static char *space, *unused_space;
static uint64_t unused_offset = BUCKETS * sizeof *buckets;
static void *blocks;
static struct block *holes; /* freed addresses, the newest first */
static size_t used[32];

bool start_memory(void) {
    if (space)
        return true;
    memory_file = memfd_create("rocm-double", MFD_CLOEXEC);
    if (memory_file < 0 || ftruncate(memory_file, 1l << 50))
        return false;
    buckets = mmap(NULL, unused_offset, PROT_READ | PROT_WRITE, MAP_SHARED, memory_file, 0);
    space = mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (buckets == MAP_FAILED || space == MAP_FAILED)
        abort();
    unused_space = space;
    return true;
}

bool is_device_address(const void *address) {
    return (uintptr_t)address - (uintptr_t)space < SPACE;
}

char *fresh_addresses(size_t size) {
    if (size > (size_t)(space + SPACE - unused_space))
        return NULL;
    unused_space += size;
    return unused_space - size;
}

static int compare(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

struct block *add_block(struct block block) {
    struct block *copy = memcpy(malloc(sizeof block), &block, sizeof block);
    tsearch(copy, &blocks, compare);
    return copy;
}

void remove_block(struct block *block) { tdelete(block, &blocks, compare); }

struct block *find_block(const void *address) {
    struct block key = {.address = (char *)address, .size = 1};
    struct block **found = tfind(&key, &blocks, compare);
    return found ? *found : NULL;
}

struct header *header_of(struct block *block) { return (struct header *)(block->bytes - PAGE); }

/* Gives the block the newest freed addresses that fit. Host memory stays mapped once freed. */
static void place(struct block *block) {
    for (struct block **link = &holes, *hole; (hole = *link); link = &hole->next)
        if (hole->span >= block->span && (hole->device == CPU) == (block->device == CPU)) {
            block->address = hole->address, block->span = hole->span;
            *link = hole->next;
            free(hole);
            return;
        }
    if (block->device != CPU)
        block->address = fresh_addresses(block->span);
    else
        block->address = aligned_alloc(PAGE, block->span);
}

static void spoil(struct block *block, int byte) {
    size_t size = block->size < JUNK ? block->size : JUNK;
    memset(block->bytes, byte, size);
    memset(block->bytes + block->size - size, byte, size);
}

hsa_status_t allocate_on(int device, size_t size, void **pointer) {
    size_t capacity = double_switch("MEMORY", 16l << 30), whole = ROUND_UP(size);
    if (!size || !pointer)
        return INVALID_ARGUMENT;
    if (size > capacity)
        return INVALID_ALLOCATION;
    if (used[device + 1] + whole > capacity)
        return OUT_OF_RESOURCES;
    struct block block = {.size = size, .span = whole, .type = HSA_EXT_POINTER_TYPE_HSA,
                          .device = device, .reach = device == CPU ? 0 : 1u << device};
    place(&block);
    if (!block.address)
        return OUT_OF_RESOURCES;
    block.bytes = block.address;
    if (device != CPU) {
        block.offset = unused_offset;
        char *mapped = mmap(NULL, PAGE + whole, PROT_READ | PROT_WRITE, MAP_SHARED, memory_file,
                            block.offset);
        if (mapped == MAP_FAILED)
            return OUT_OF_RESOURCES;
        unused_offset += PAGE + whole;
        block.bytes = mapped + PAGE;
    }
    spoil(&block, 0xa5);
    used[device + 1] += whole;
    double_add("allocations", 1);
    double_add("bytes", size);
    *pointer = add_block(block)->address;
    return 0;
}

/* For tests: maps `count` chunks of virtual memory side by side, as an expandable segment has. */
void *double_map_chunks(int device, size_t chunk, size_t count) {
    LOCKED;
    void *pointer = NULL;
    fresh_addresses(3 * PAGE); /* the reservation's other addresses are not mapped */
    if (allocate_on(device, chunk * count, &pointer))
        return NULL;
    fresh_addresses(chunk);
    find_block(pointer)->chunk = chunk;
    find_block(pointer)->type = POINTER_TYPE_VMEM;
    return pointer;
}

/* Takes the lock itself, since callbacks run without it. */
hsa_status_t free_block(void *pointer) {
    struct block *block;
    if (!pointer)
        return 0;
    {
        LOCKED;
        block = find_block(pointer);
        if (!block || block->address != pointer || block->type != HSA_EXT_POINTER_TYPE_HSA)
            return INVALID_ALLOCATION;
        check_idle(block, "freed");
        remove_block(block);
    }
    for (struct notice *notice; (notice = block->notices); free(notice)) {
        block->notices = notice->next;
        notice->callback(notice->pointer, notice->data);
    }
    LOCKED;
    size_t whole = ROUND_UP(block->size);
    if (block->device == CPU) {
        spoil(block, 0xdd);
    } else {
        if (block->exported)
            withdraw(block);
        if (block->exported && header_of(block)->importers)
            double_add("freed_while_mapped", 1);
        else
            madvise(header_of(block), PAGE + whole, MADV_REMOVE);
        munmap(header_of(block), PAGE + whole);
    }
    used[block->device + 1] -= whole;
    double_add("allocations", -1);
    double_add("bytes", -(long)block->size);
    block->next = holes, holes = block;
    return 0;
}

hsa_status_t hsa_amd_memory_pool_allocate(
    hsa_amd_memory_pool_t pool, size_t size, uint32_t flags, void **pointer) {
    ENTER;
    int device = pool_device(pool);
    if (device == NO_AGENT)
        return (hsa_status_t)HSA_STATUS_ERROR_INVALID_MEMORY_POOL;
    return flags ? INVALID_ARGUMENT : allocate_on(device, size, pointer);
}

hsa_status_t hsa_amd_memory_pool_free(void *pointer) {
    int injected = double_enter(__func__);
    if (in_child())
        double_violation("a forked child frees its parent's memory");
    TRY(usable());
    TRY(free_block(pointer));
    return injected;
}

hsa_status_t hsa_amd_pointer_info(const void *pointer, hsa_amd_pointer_info_t *info,
                                  void *(*alloc)(size_t), uint32_t *count, hsa_agent_t **agents) {
    TRY(double_enter(__func__));
    if (!in_child())
        TRY(usable());
    LOCKED;
    if (!pointer || !info || !info->size || alloc || count || agents)
        return INVALID_ARGUMENT;
    struct block *block = in_child() ? NULL : find_block(pointer);
    if (!block && !in_child())
        block = find_pin(pointer, 1);
    if (block && block->host && double_switch("HIDDEN_PINS", 0))
        block = NULL;
    if (block && block->managed_on && !double_switch("NO_HMM", 0))
        block = NULL; /* with HMM it is ordinary pages, which the kernel moves */
    hsa_amd_pointer_info_t found;
    memset(&found, 0xa5, sizeof found); /* only the type means anything for unknown memory */
    found.size = info->size < sizeof found ? info->size : sizeof found;
    found.type = block ? block->type : HSA_EXT_POINTER_TYPE_UNKNOWN;
    if (block) {
        size_t skipped = block->host ? block->host - block->bytes : 0;
        found.agentBaseAddress = block->address + skipped;
        found.hostBaseAddress = block->host ? block->host : block->address;
        found.sizeInBytes = block->claimed ? block->claimed : block->size - skipped;
        if (block->chunk) { /* the runtime repeats the address, beside the size of a whole chunk */
            found.agentBaseAddress = found.hostBaseAddress = (void *)pointer;
            found.sizeInBytes = block->chunk;
        }
        found.userData = NULL;
        found.agentOwner = agent_of(block->device);
        found.global_flags = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
    }
    memcpy(info, &found, found.size);
    return 0;
}

hsa_status_t hsa_amd_register_deallocation_callback(
    void *pointer, hsa_amd_deallocation_callback_t callback, void *data) {
    ENTER;
    if (!pointer || !callback)
        return INVALID_ARGUMENT;
    struct block *block = find_block(pointer);
    if (!block || block->type != HSA_EXT_POINTER_TYPE_HSA)
        return INVALID_ALLOCATION;
    struct notice notice = {block->notices, callback, pointer, data};
    block->notices = memcpy(malloc(sizeof notice), &notice, sizeof notice);
    return 0;
}
