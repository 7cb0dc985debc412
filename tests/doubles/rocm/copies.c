/* Copies and signals. An asynchronous copy runs only when its own signal is waited for. */
#include "state.h"

#define LIVE 0x51674a1

#define MAX_ENTRIES 1024

struct copy {
    char *target;
    const char *source;
    size_t size;
};

struct signal {
    int magic, device;
    hsa_signal_value_t value;
    bool woken, doomed, has_event;
    struct copy *copies; /* not NULL while they are queued */
    size_t count;
    struct signal *next;
};

/* The batch call's descriptor, as far as a list of linear copies uses it. */
struct copy_op {
    uint16_t version, type, num_entries, traffic_class;
    hsa_signal_t completion_signal;
    void **src_list;
    hsa_agent_t src_agent, *dst_agent_list;
    void **dst_list;
    size_t *size_list;
    uint64_t reserved[9];
};
_Static_assert(sizeof(struct copy_op) == 128, "a descriptor is 128 bytes");

long acquires[32];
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
        for (struct copy *copy = signal->copies; copy < signal->copies + signal->count; copy++)
            if ((size_t)(copy->target - block->address) < block->size ||
                (size_t)(copy->source - block->address) < block->size)
                return double_violation("%p is %s under a queued copy", block->address, what);
}

static bool on_device(const void *address) {
    struct block *block = find_block(address);
    return block && block->device != CPU;
}

static void move(struct copy copy, char *to, const char *from) {
    bool to_device = on_device(copy.target), from_device = on_device(copy.source);
    if (to < from + copy.size && from < to + copy.size)
        double_violation("a copy's ranges overlap");
    memmove(to, from, copy.size);
    double_add("copies", 1);
    if (to_device != from_device) {
        double_add(to_device ? "uploaded" : "downloaded", copy.size);
        struct block *pin = find_pin(to_device ? from : to, copy.size);
        double_add("in_place", pin && pin->is_shared ? copy.size : 0);
    }
    struct block *block = find_block(copy.target);
    if (to_device && block->device >= 0)
        block->written_in = acquires[block->device] + 1;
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
        struct block *block = find_block(sides[side]);
        if (block && block->chunk && size > block->chunk)
            double_violation("a range that is longer than a chunk is taken for host memory");
        if (is_device_address(sides[side]) && block)
            bytes[side] = bytes_at(sides[side], size, CPU);
        else
            bytes[side] = can_lock(sides[side], size) ? (char *)sides[side] : NULL;
        if (!bytes[side])
            return HSA_STATUS_ERROR;
    }
    move((struct copy){target, source, size}, bytes[0], bytes[1]);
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

static hsa_status_t submit(const struct copy *copies, size_t count, int to, int from,
                           hsa_signal_t done) {
    if (to == NO_AGENT || from == NO_AGENT)
        return INVALID_AGENT;
    struct signal *signal = signal_of(done);
    if (!signal)
        return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (!count || !copies->size)
        return 0; /* and the signal never drops */
    if (signal->copies || signal->value != 1)
        double_violation("a copy's signal is shared, or does not start at 1");
    signal->device = from == CPU ? to : from;
    for (const struct copy *copy = copies; copy < copies + count; copy++) {
        if ((to != CPU) != on_device(copy->target) || (from != CPU) != on_device(copy->source))
            double_violation("a copy's agents are not those of its memory");
        if (!bytes_at(copy->target, copy->size, signal->device) ||
            !bytes_at(copy->source, copy->size, signal->device))
            return HSA_STATUS_ERROR;
    }
    signal->copies = memcpy(malloc(count * sizeof *copies), copies, count * sizeof *copies);
    signal->count = count;
    signal->woken = waiting = false;
    queued++;
    double_add("queued", 1);
    return 0;
}

hsa_status_t hsa_amd_memory_async_copy(
    void *target, hsa_agent_t target_agent, const void *source, hsa_agent_t source_agent,
    size_t size, uint32_t count, const hsa_signal_t *dependencies, hsa_signal_t done) {
    ENTER;
    if (!target || !source || !done.handle || count || dependencies)
        return INVALID_ARGUMENT;
    struct copy copy = {target, source, size};
    return submit(&copy, 1, device_of(target_agent), device_of(source_agent), done);
}

hsa_status_t hsa_amd_memory_async_copy_rect(
    const hsa_pitched_ptr_t *target, const hsa_dim3_t *target_corner,
    const hsa_pitched_ptr_t *source, const hsa_dim3_t *source_corner, const hsa_dim3_t *range,
    hsa_agent_t agent, hsa_amd_copy_direction_t direction, uint32_t count,
    const hsa_signal_t *dependencies, hsa_signal_t done) {
    ENTER;
    static const hsa_dim3_t zero;
    if (double_switch("NO_SDMA", 0))
        return OUT_OF_RESOURCES;
    if (((uintptr_t)target->base | (uintptr_t)source->base | target->pitch | source->pitch) % 4 ||
        range->x > target->pitch || range->x > source->pitch || range->z != 1 || count ||
        dependencies || direction == hsaHostToHost || memcmp(target_corner, &zero, sizeof zero) ||
        memcmp(source_corner, &zero, sizeof zero))
        return INVALID_ARGUMENT;
    struct copy *rows = calloc(range->y, sizeof *rows);
    for (size_t row = 0; row < range->y; row++)
        rows[row] = (struct copy){(char *)target->base + row * target->pitch,
                                  (char *)source->base + row * source->pitch, range->x};
    int gpu = device_of(agent);
    hsa_status_t status = submit(rows, range->y, direction == hsaDeviceToHost ? CPU : gpu,
                                 direction == hsaHostToDevice ? CPU : gpu, done);
    free(rows);
    return status;
}

#ifndef NO_DMABUF /* that build stands for an old runtime */
/* Every descriptor is checked first. FAILING_OP is the one, from 1, that then fails to start. */
hsa_status_t hsa_amd_memory_async_batch_copy(const struct copy_op *ops, uint32_t op_count,
                                             uint32_t count, const hsa_signal_t *dependencies) {
    ENTER;
    static const uint64_t zeros[9];
    static struct copy copies[MAX_ENTRIES];
    if (!op_count || count || dependencies || double_switch("NO_LISTS", 0))
        return INVALID_ARGUMENT;
    for (const struct copy_op *op = ops; op < ops + op_count; op++) {
        if (op->version != 1 || op->type || !op->num_entries || op->num_entries > MAX_ENTRIES ||
            memcmp(op->reserved, zeros, sizeof zeros))
            return INVALID_ARGUMENT;
        for (int at = 0; at < op->num_entries; at++)
            if (!op->size_list[at] || op->dst_agent_list[at].handle != op->dst_agent_list->handle)
                return INVALID_ARGUMENT;
    }
    for (const struct copy_op *op = ops; op < ops + op_count; op++) {
        if (op - ops + 1 == double_switch("FAILING_OP", 0))
            return OUT_OF_RESOURCES;
        for (int at = 0; at < op->num_entries; at++)
            copies[at] = (struct copy){op->dst_list[at], op->src_list[at], op->size_list[at]};
        TRY(submit(copies, op->num_entries, device_of(*op->dst_agent_list),
                   device_of(op->src_agent), op->completion_signal));
    }
    return 0;
}
#endif

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t count,
                                   const hsa_agent_t *consumers, uint64_t attributes,
                                   hsa_signal_t *handle) {
    ENTER;
    if (!handle || (count && !consumers))
        return INVALID_ARGUMENT;
    struct signal signal = {.magic = LIVE, .value = value, .next = signals,
                            .has_event = !(attributes & HSA_AMD_SIGNAL_AMD_GPU_ONLY)};
    signals = memcpy(malloc(sizeof signal), &signal, sizeof signal);
    handle->handle = (uintptr_t)signals;
    double_add("signals", 1);
    double_add("driver_events", signal.has_event);
    return 0;
}

hsa_status_t hsa_signal_create(
    hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers, hsa_signal_t *handle) {
    return hsa_amd_signal_create(value, count, consumers, 0, handle);
}

hsa_status_t hsa_signal_destroy(hsa_signal_t handle) {
    int injected = double_enter(__func__);
    LOCKED;
    struct signal *signal = signal_of(handle);
    if (!signal)
        return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (signal->copies)
        double_violation("a signal is destroyed under a queued copy");
    signal->magic = 0; /* its memory stays, so that a later use is caught */
    double_add("signals", -1);
    double_add("driver_events", -signal->has_event);
    return injected;
}

/* The calls below have no status, so an injected error fails the signal's copy. */

void hsa_signal_store_screlease(hsa_signal_t handle, hsa_signal_value_t value) {
    int injected = double_enter(__func__);
    LOCKED;
    struct signal *signal = signal_of(handle);
    if (!signal)
        return;
    if (signal->copies)
        double_violation("a signal is set under a queued copy");
    signal->value = value, signal->doomed = injected;
}

static hsa_signal_value_t await(hsa_signal_t handle, hsa_signal_condition_t condition,
                                hsa_signal_value_t value, uint64_t timeout, int injected) {
    struct signal *signal = signal_of(handle);
    if (!signal)
        return -1;
    signal->doomed |= injected != 0;
    if (!signal->copies) {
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
    bool works = !signal->doomed;
    for (struct copy *copy = signal->copies; copy < signal->copies + signal->count; copy++) {
        char *to = bytes_at(copy->target, copy->size, signal->device);
        char *from = bytes_at(copy->source, copy->size, signal->device);
        if ((works = works && to && from))
            move(*copy, to, from);
    }
    signal->value = works ? signal->value - 1 : -1;
    free(signal->copies);
    signal->copies = NULL, signal->count = 0;
    queued--;
    double_add("queued", -1);
    double_add("syncs", !waiting);
    waiting = true;
    return signal->value;
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t handle, hsa_signal_condition_t condition,
                                             hsa_signal_value_t value, uint64_t timeout,
                                             hsa_wait_state_t state) {
    (void)state;
    int injected = double_enter(__func__);
    LOCKED;
    return await(handle, condition, value, timeout, injected);
}

#ifndef NO_DMABUF
/* Unlike the wait for one signal, this one ends early only at its timeout. */
uint32_t hsa_amd_signal_wait_all(uint32_t count, hsa_signal_t *handles,
                                 hsa_signal_condition_t *conditions, hsa_signal_value_t *values,
                                 uint64_t timeout, hsa_wait_state_t state,
                                 hsa_signal_value_t *found) {
    (void)state;
    int injected = double_enter(__func__);
    LOCKED;
    if (timeout != UINT64_MAX)
        return -1;
    for (uint32_t at = 0; at < count; at++) {
        if (conditions[at] != HSA_SIGNAL_CONDITION_LT)
            return -1;
        do
            found[at] = await(handles[at], conditions[at], values[at], timeout, at ? 0 : injected);
        while (found[at] >= values[at]);
    }
    return 0;
}
#endif
