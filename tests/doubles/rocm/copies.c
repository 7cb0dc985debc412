/* Copies and signals. An asynchronous copy runs only when its own signal is waited for. */
#include "state.h"

#define LIVE 0x51674a1

struct signal {
    int magic, device;
    hsa_signal_value_t value;
    bool woken, doomed;
    char *target; /* not NULL while a copy is queued */
    const char *source;
    size_t size;
    struct signal *next;
};

static struct signal *signals;
static long queued;
static bool waiting; /* waits with no new copy between them count as one synchronisation */

char *bytes_at(const void *address, size_t size, int device) {
    struct block *block = find_block(address);
    if (!block && (block = find_pin(address, size)) && block->address != block->bytes)
        block = NULL; /* devices know that pin by another address */
    size_t offset = block ? (size_t)((char *)address - block->address) : 0;
    if (!block)
        double_violation("a device touches %p, which is neither allocated nor locked", address);
    else if (size > block->size - offset)
        double_violation("%zu bytes at %p overrun their allocation", size, address);
    else if (device >= 0 && !(block->reach >> device & 1))
        double_violation("device %d has no access to %p", device, address);
    else {
        if (block->type == HSA_EXT_POINTER_TYPE_IPC && header_of(block)->freed &&
            !double_switch("ALLOW_STALE_READS", 0))
            double_violation("a copy through %p, which its exporter has freed", address);
        return block->bytes + offset;
    }
    return NULL;
}

void check_idle(struct block *block, const char *what) {
    for (struct signal *signal = signals; queued && signal; signal = signal->next)
        if (signal->target && ((size_t)(signal->target - block->address) < block->size ||
                               (size_t)(signal->source - block->address) < block->size))
            return double_violation("%p is %s under a queued copy", block->address, what);
}

static bool on_device(const void *address) {
    struct block *block = find_block(address);
    return block && block->device != CPU;
}

static void move(char *to, const char *from, size_t size, bool to_device, bool from_device) {
    if (to < from + size && from < to + size)
        double_violation("a copy's ranges overlap");
    memmove(to, from, size);
    double_add("copies", 1);
    if (to_device != from_device)
        double_add(to_device ? "uploaded" : "downloaded", size);
}

hsa_status_t hsa_memory_copy(void *target, const void *source, size_t size) {
    ENTER;
    if (!target || !source)
        return INVALID_ARGUMENT;
    if (!size)
        return 0;
    const void *sides[] = {target, source};
    char *bytes[2];
    if (!on_device(target) && !on_device(source) &&
        (is_device_address(target) || is_device_address(source)))
        double_violation("the CPU copies, and faults on a device's address");
    for (int side = 0; side < 2; side++) {
        if (is_device_address(sides[side]) && find_block(sides[side]))
            bytes[side] = bytes_at(sides[side], size, CPU);
        else
            bytes[side] = can_lock(sides[side], size) ? (char *)sides[side] : NULL;
        if (!bytes[side])
            return HSA_STATUS_ERROR;
    }
    move(bytes[0], bytes[1], size, on_device(target), on_device(source));
    double_add("syncs", 1);
    return 0;
}

static struct signal *signal_of(hsa_signal_t handle) {
    struct signal *signal = (struct signal *)handle.handle;
    if (signal && signal->magic == LIVE && !in_child())
        return signal;
    double_violation("a signal that is destroyed, or another process's");
    return NULL;
}

hsa_status_t hsa_amd_memory_async_copy(
    void *target, hsa_agent_t target_agent, const void *source, hsa_agent_t source_agent,
    size_t size, uint32_t count, const hsa_signal_t *dependencies, hsa_signal_t done) {
    ENTER;
    int to = device_of(target_agent), from = device_of(source_agent);
    if (!target || !source || !done.handle || count || dependencies)
        return INVALID_ARGUMENT;
    if (to == NO_AGENT || from == NO_AGENT)
        return INVALID_AGENT;
    struct signal *signal = signal_of(done);
    if (!signal)
        return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (!size)
        return 0; /* and the signal never drops */
    if ((to != CPU) != on_device(target) || (from != CPU) != on_device(source))
        double_violation("a copy's agents are not those of its memory");
    if (signal->target || signal->value != 1)
        double_violation("a copy's signal is shared, or does not start at 1");
    signal->device = from == CPU ? to : from;
    if (!bytes_at(target, size, signal->device) || !bytes_at(source, size, signal->device))
        return HSA_STATUS_ERROR;
    signal->target = target, signal->source = source, signal->size = size;
    signal->woken = waiting = false;
    queued++;
    double_add("queued", 1);
    return 0;
}

hsa_status_t hsa_signal_create(
    hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers, hsa_signal_t *handle) {
    ENTER;
    if (!handle || (count && !consumers))
        return INVALID_ARGUMENT;
    struct signal signal = {.magic = LIVE, .value = value, .next = signals};
    signals = memcpy(malloc(sizeof signal), &signal, sizeof signal);
    handle->handle = (uintptr_t)signals;
    double_add("signals", 1);
    return 0;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t handle) {
    int injected = double_enter(__func__);
    LOCKED;
    struct signal *signal = signal_of(handle);
    if (!signal)
        return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (signal->target)
        double_violation("a signal is destroyed under a queued copy");
    signal->magic = 0; /* its memory stays, so that a later use is caught */
    double_add("signals", -1);
    return injected;
}

/* The next two calls have no status, so an injected error fails the signal's copy. */

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value) {
    int injected = double_enter(__func__);
    LOCKED;
    struct signal *signal = signal_of(handle);
    if (!signal)
        return;
    if (signal->target)
        double_violation("a signal is set under a queued copy");
    signal->value = value, signal->doomed = injected;
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t handle, hsa_signal_condition_t condition,
                                             hsa_signal_value_t value, uint64_t timeout,
                                             hsa_wait_state_t state) {
    (void)state;
    int injected = double_enter(__func__);
    LOCKED;
    struct signal *signal = signal_of(handle);
    if (!signal)
        return -1;
    signal->doomed |= injected != 0;
    if (!signal->target) {
        if (timeout && condition == HSA_SIGNAL_CONDITION_LT && signal->value >= value) {
            double_violation("a wait that nothing will end");
            return -1;
        }
        return signal->value;
    }
    if (!signal->woken) { /* the first wait ends early */
        signal->woken = true;
        return signal->value;
    }
    char *to = bytes_at(signal->target, signal->size, signal->device);
    char *from = bytes_at(signal->source, signal->size, signal->device);
    bool works = to && from && !signal->doomed;
    if (works)
        move(to, from, signal->size, on_device(signal->target), on_device(signal->source));
    signal->value = works ? signal->value - 1 : -1;
    signal->target = NULL;
    queued--;
    double_add("queued", -1);
    double_add("syncs", !waiting);
    waiting = true;
    return signal->value;
}
