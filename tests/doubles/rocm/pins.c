/* Locked host memory. Pins may overlap, and each has addresses of its own on the devices. */
#include <stdio.h>
#include <sys/mman.h>

#include "state.h"

static struct block *pins;

struct block *find_pin(const void *host, size_t size) {
    for (struct block *pin = pins; pin; pin = pin->next)
        if (pin->bytes <= (char *)host && (char *)host + size <= pin->bytes + pin->size)
            return pin;
    return NULL;
}

/* Whether a mapping in the range has that letter at that place in its rights, such as "rw-s". */
static bool find_mapping(uintptr_t start, uintptr_t end, int place, char letter) {
    FILE *maps = fopen("/proc/self/maps", "re");
    bool found = false;
    uintptr_t low, high;
    char rights[5];
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &low, &high, rights) == 3)
        if (low < end && start < high && rights[place] == letter)
            found = true;
    fclose(maps);
    return found;
}

bool can_lock(const void *host, size_t size) {
    uintptr_t start = (uintptr_t)host & ~(PAGE - 1), end = (uintptr_t)host + size;
    if (is_device_address(host) || msync((void *)start, end - start, MS_ASYNC))
        return false;
    return !double_switch("REFUSE_READ_ONLY", 0) || !find_mapping(start, end, 1, '-');
}

hsa_status_t hsa_amd_memory_lock(
    void *host, size_t size, hsa_agent_t *agents, int count, void **agent_pointer) {
    ENTER;
    if (!host || !size || !agent_pointer)
        return INVALID_ARGUMENT;
    size_t skipped = (uintptr_t)host % PAGE; /* the driver locks whole pages */
    struct block block = {.bytes = (char *)host - skipped, .size = skipped + size, .host = host,
                          .type = HSA_EXT_POINTER_TYPE_LOCKED, .device = CPU, .next = pins};
    TRY(reach_of(count, agents, &block.reach));
    if (!can_lock(host, size))
        return HSA_STATUS_ERROR;
    if (double_count("pinned") + (long)size > double_switch("PIN_LIMIT", 1l << 40))
        return OUT_OF_RESOURCES;
    if (double_switch("SAME_PIN_ADDRESS", 0)) {
        block.address = block.bytes;
        pins = memcpy(malloc(sizeof block), &block, sizeof block);
    } else {
        if (!(block.address = fresh_addresses(ROUND_UP(block.size))))
            return OUT_OF_RESOURCES;
        pins = add_block(block);
    }
    pins->is_shared = find_mapping((uintptr_t)host, (uintptr_t)host + size, 3, 's');
    double_add("pins", 1);
    double_add("pinned", size);
    *agent_pointer = block.address + skipped;
    return 0;
}

hsa_status_t hsa_amd_memory_unlock(void *host) {
    if (in_child())
        double_violation("a forked child unlocks its parent's memory");
    ENTER_RELEASE;
    struct block **oldest = NULL;
    for (struct block **link = &pins; *link; link = &(*link)->next)
        if ((*link)->host == host) {
            if (oldest && (*oldest)->size != (*link)->size)
                double_violation("an unlock of %p, where pins of different lengths start", host);
            oldest = link;
        }
    if (!oldest) {
        double_violation("an unlock of %p, which is not locked", host);
        return 0;
    }
    /* Equal pins are counted references, so the addresses of each last until all have gone. */
    struct block *pin = *oldest;
    *oldest = pin->next;
    double_add("pins", -1);
    double_add("pinned", -(pin->bytes + pin->size - pin->host));
    static struct block *spent;
    pin->next = spent, spent = pin;
    for (pin = pins; pin; pin = pin->next)
        if (pin->host == host)
            return injected;
    for (struct block **link = &spent; (pin = *link);) {
        if (pin->host != host) {
            link = &pin->next;
            continue;
        }
        *link = pin->next;
        check_idle(pin, "unlocked");
        if (pin->address != pin->bytes)
            remove_block(pin);
        free(pin);
    }
    return injected;
}
