/* Starting and stopping, the agents and their pools. */
#include <pthread.h>
#include <stdio.h>

#include "state.h"

/* The pool that suits comes last, after each kind that does not. */
enum { GROUP_POOL, CLOSED_POOL, FINE_POOL, COARSE_POOL, POOLS };
enum { FIRST_AGENT = 0x5100, FIRST_POOL = 0x7100, MOST_DEVICES = 16 };

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static int inits, devices, first_device;
static bool forked;

void take_lock(void) { pthread_mutex_lock(&guard); }
void drop_lock(int *unused) { (void)unused, pthread_mutex_unlock(&guard); }

static void after_fork(void) {
    forked = inits > 0;
    guard = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}
__attribute__((constructor)) static void prepare(void) { pthread_atfork(NULL, NULL, after_fork); }

bool in_child(void) { return forked; }
int device_count(void) { return devices; }
int physical_of(int device) { return first_device + device; }

static hsa_status_t started(void) { return inits ? 0 : HSA_STATUS_ERROR_NOT_INITIALIZED; }
hsa_status_t usable(void) { return forked ? HSA_STATUS_ERROR : started(); }
/* A call that needs no kernel driver works in a forked child too. */
#define ENTER_QUERY TRY(double_enter(__func__)); TRY(started()); LOCKED

hsa_agent_t agent_of(int device) {
    return (hsa_agent_t){device == HIDDEN ? 0 : FIRST_AGENT + 1 + device};
}

int device_of(hsa_agent_t agent) {
    uint64_t index = agent.handle - FIRST_AGENT;
    return index <= (uint64_t)devices ? (int)index - 1 : NO_AGENT;
}

int pool_device(hsa_amd_memory_pool_t pool) {
    uint64_t index = pool.handle - FIRST_POOL;
    if (index / POOLS > (uint64_t)devices || index % POOLS < FINE_POOL)
        return NO_AGENT;
    if (index >= POOLS && index % POOLS == FINE_POOL)
        double_violation("an allocation from a GPU's fine-grained pool");
    return (int)(index / POOLS) - 1;
}

hsa_status_t reach_of(size_t count, const hsa_agent_t *agents, unsigned *reach) {
    if (!count != !agents)
        return INVALID_ARGUMENT;
    *reach = count ? 0 : ~0u;
    for (size_t index = 0; index < count; index++) {
        int device = device_of(agents[index]);
        if (device == NO_AGENT)
            return INVALID_AGENT;
        if (device != CPU)
            *reach |= 1u << device;
    }
    return 0;
}

hsa_status_t hsa_init(void) {
    TRY(double_enter(__func__));
    LOCKED;
    if (!inits) {
        if (double_switch("NO_DRIVER", 0) || !start_memory())
            return OUT_OF_RESOURCES;
        devices = double_switch("DEVICES", 2);
        devices = devices > MOST_DEVICES ? MOST_DEVICES : devices;
        first_device = double_switch("FIRST_DEVICE", 0);
    }
    inits++;
    double_add("inits", 1);
    return 0;
}

hsa_status_t hsa_shut_down(void) {
    int injected = double_enter(__func__);
    TRY(started());
    LOCKED;
    inits--;
    double_add("inits", -1);
    return injected;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text) {
    TRY(double_enter(__func__));
#define TEXT(name, words) case name: *text = #name ": " words; return 0
    switch (status) {
        TEXT(HSA_STATUS_SUCCESS, "It worked.");
        TEXT(HSA_STATUS_ERROR, "Something went wrong.");
        TEXT(HSA_STATUS_ERROR_INVALID_ARGUMENT, "An argument is wrong.");
        TEXT(HSA_STATUS_ERROR_INVALID_ALLOCATION, "The allocation is wrong.");
        TEXT(HSA_STATUS_ERROR_INVALID_AGENT, "The agent is wrong.");
        TEXT(HSA_STATUS_ERROR_INVALID_SIGNAL, "The signal is wrong.");
        TEXT(HSA_STATUS_ERROR_OUT_OF_RESOURCES, "Something ran out.");
        TEXT(HSA_STATUS_ERROR_RESOURCE_FREE, "Something could not be released.");
        TEXT(HSA_STATUS_ERROR_NOT_INITIALIZED, "The runtime has not been started.");
    default:
        return INVALID_ARGUMENT;
    }
}

#define ANSWER(attribute, type, answer) case attribute: *(type *)value = (answer); return 0

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
    ENTER_QUERY;
    switch ((int)attribute) {
        ANSWER(HSA_SYSTEM_INFO_VERSION_MAJOR, uint16_t, 1);
        ANSWER(HSA_SYSTEM_INFO_VERSION_MINOR, uint16_t, 14);
#ifndef NO_DMABUF
        ANSWER(SYSTEM_INFO_DMABUF_SUPPORTED, bool, !double_switch("NO_DMABUF", 0));
#endif
    }
    return INVALID_ARGUMENT;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void *), void *data) {
    TRY(double_enter(__func__));
    TRY(started());
    for (int device = CPU; device < devices; device++)
        TRY(callback(agent_of(device), data));
    return 0;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
    ENTER_QUERY;
    int device = device_of(agent);
    if (device == NO_AGENT)
        return INVALID_AGENT;
    switch ((int)attribute) {
        ANSWER(HSA_AGENT_INFO_DEVICE, hsa_device_type_t,
               device == CPU ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
        ANSWER(HSA_AMD_AGENT_INFO_BDFID, uint32_t, (0x1a + physical_of(device)) << 8 | 3 << 3);
        ANSWER(HSA_AMD_AGENT_INFO_DOMAIN, uint32_t, 1);
    case HSA_AMD_AGENT_INFO_UUID:
        if (device == CPU || double_switch("NO_UUID", 0))
            strcpy(value, device == CPU ? "CPU-XX" : "GPU-XX");
        else
            sprintf(value, "GPU-a3d0c0de%08x", physical_of(device));
        return 0;
    }
    return INVALID_ARGUMENT;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*callback)(hsa_amd_memory_pool_t, void *), void *data) {
    TRY(double_enter(__func__));
    TRY(started());
    int device = device_of(agent);
    if (device == NO_AGENT)
        return INVALID_AGENT;
    for (int kind = 0; kind < POOLS; kind++)
        TRY(callback((hsa_amd_memory_pool_t){FIRST_POOL + (device + 1) * POOLS + kind}, data));
    return 0;
}

hsa_status_t hsa_amd_memory_pool_get_info(
    hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute, void *value) {
    ENTER_QUERY;
    uint64_t index = pool.handle - FIRST_POOL, kind = index % POOLS;
    if (index / POOLS > (uint64_t)devices)
        return (hsa_status_t)HSA_STATUS_ERROR_INVALID_MEMORY_POOL;
    switch ((int)attribute) {
        ANSWER(HSA_AMD_MEMORY_POOL_INFO_SEGMENT, hsa_amd_segment_t,
               kind == GROUP_POOL ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
        ANSWER(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, uint32_t,
               kind == FINE_POOL ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED
                                 : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED);
        ANSWER(HSA_AMD_MEMORY_POOL_INFO_SIZE, size_t, double_switch("MEMORY", 16l << 30));
        ANSWER(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, bool, kind != CLOSED_POOL);
        ANSWER(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE, size_t, PAGE);
    }
    return INVALID_ARGUMENT;
}
