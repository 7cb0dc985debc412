/* Hands out the lowest device addresses that fit, so that freed ones come back at once. */
#include "double.h"

CUdeviceptr first_address;
static struct table holes[2];

bool start_addresses(void) {
    void *start = mmap(NULL, 2 * SPACE_SIZE + GRANULE, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return false;
    first_address = ROUND_UP((CUdeviceptr)start, GRANULE);
    return_addresses(OWN, first_address, SPACE_SIZE);
    return_addresses(MAPPED, first_address + SPACE_SIZE, SPACE_SIZE);
    return true;
}

CUdeviceptr take_addresses(enum space space, size_t size, size_t alignment) {
    for (size_t index = 0; size <= SPACE_SIZE && index < holes[space].count; index++) {
        struct range *hole = holes[space].at[index];
        CUdeviceptr low = hole->base, high = low + hole->size, base = ROUND_UP(low, alignment);
        if (base + size > high)
            continue;
        erase(&holes[space], hole);
        return_addresses(space, low, base - low);
        return_addresses(space, base + size, high - base - size);
        return base;
    }
    return 0;
}

void return_addresses(enum space space, CUdeviceptr base, size_t size) {
    if (!size)
        return;
    for (struct range *next; (next = overlapping(&holes[space], base - 1, size + 2));) {
        base = next->base < base ? next->base : base;
        size += next->size;
        erase(&holes[space], next);
    }
    insert(&holes[space], (struct range){.base = base, .size = size});
}
