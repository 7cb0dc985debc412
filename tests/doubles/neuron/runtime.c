/* The runtime's state, and which cores a process sees and reserves. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "double.h"

enum { MOST_CORES = 128 };

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static int state = UNINITIALIZED;
static int claims[MOST_CORES], claimed;
int reserved_cores;

static void in_child(void) {
    guard = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (state == SUCCESS)
        state = FAILURE;
}

__attribute__((constructor)) static void prepare(void) { pthread_atfork(NULL, NULL, in_child); }

static int take_turn(const char *call) {
    if (pthread_mutex_trylock(&guard)) {
        if (double_switch("ONE_THREAD", 0))
            double_violation("%s beside another thread's call", call);
        pthread_mutex_lock(&guard);
    }
    if (state == FAILURE)
        double_violation("%s in a forked child", call);
    return double_enter(call);
}

int enter(const char *call) {
    int status = take_turn(call);
    return status ? status : state;
}

int leave(int status) {
    pthread_mutex_unlock(&guard);
    return status;
}

/* How many cores are visible. `first` is the lowest physical number that they may have. */
static int visible(int *first, bool *any_will_do) {
    const char *range = getenv("NEURON_RT_VISIBLE_CORES"), *count = getenv("NEURON_RT_NUM_CORES");
    int total = double_switch("DEVICES", 2), low = 0, high = total - 1;
    if (range && sscanf(range, "%d-%d", &low, &high) == 1)
        high = low;
    else if (!range && count)
        high = atoi(count) - 1;
    *first = double_switch("FIRST_DEVICE", 0) + low;
    *any_will_do = !range && count;
    return low < 0 || high < low || high >= total || high >= MOST_CORES ? 0 : high - low + 1;
}

/* Processes with the same MACHINE share its cores. An abstract name is held until its owner dies. */
static bool claim(int core) {
    long machine = double_switch("MACHINE", 0);
    if (!machine)
        return true;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "nrt-double-%ld-%d", machine, core);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(fd, (struct sockaddr *)&name, sizeof name)) {
        close(fd);
        return false;
    }
    claims[claimed++] = fd;
    return true;
}

static void release_cores(void) {
    while (claimed)
        close(claims[--claimed]);
    reserved_cores = 0;
}

int nrt_init(int framework, const char *version, const char *layer_version) {
    int status = take_turn("nrt_init"), first;
    bool any_will_do;
    if (status)
        return leave(status);
    if (state != UNINITIALIZED) {
        double_violation("a second nrt_init");
        return leave(FAILURE);
    }
    if (framework < 1 || framework > 5 || !version || !layer_version)
        return leave(INVALID);
    int wanted = visible(&first, &any_will_do);
    int end = first + (any_will_do ? double_switch("DEVICES", 2) : wanted);
    for (int core = first; core < end && reserved_cores < wanted; core++)
        reserved_cores += claim(core);
    if (!wanted || reserved_cores < wanted) {
        release_cores();
        return leave(double_switch("BUSY_STATUS", FAILURE));
    }
    return leave(state = SUCCESS);
}

void nrt_close(void) {
    if (!enter("nrt_close")) {
        release_cores();
        state = CLOSED;
    }
    leave(SUCCESS);
}

static int count_cores(const char *call, bool all, uint32_t *count) {
    int status = double_enter(call), first;
    bool any_will_do;
    if (!status)
        *count = all ? double_switch("DEVICES", 2) : visible(&first, &any_will_do);
    return status;
}

int nrt_get_total_nc_count(uint32_t *count) { return count_cores(__func__, true, count); }
int nrt_get_visible_nc_count(uint32_t *count) { return count_cores(__func__, false, count); }

#if DMABUF_FORMS /* the build without dma-buf stands for an old library */
int nrt_get_total_vnc_count(uint32_t *count) { return count_cores(__func__, true, count); }
int nrt_get_visible_vnc_count(uint32_t *count) { return count_cores(__func__, false, count); }

int nrt_get_version(void *version, size_t size) {
    struct {
        uint64_t numbers[4];
        char detail[128], git_hash[64];
    } own = {{2, 30, 1, 0}, "a double", ""};
    int status = double_enter(__func__);
    if (status || size > sizeof own)
        return status ? status : INVALID;
    memcpy(version, &own, size);
    return SUCCESS;
}

const char *nrt_get_status_as_str(int status) {
    switch (status) {
    case SUCCESS: return "NRT_SUCCESS";
    case FAILURE: return "NRT_FAILURE";
    case INVALID: return "NRT_INVALID";
    case INVALID_HANDLE: return "NRT_INVALID_HANDLE";
    case RESOURCE: return "NRT_RESOURCE";
    case UNINITIALIZED: return "NRT_UNINITIALIZED";
    case CLOSED: return "NRT_CLOSED";
    case 101: return "NRT_EXEC_UNIT_UNRECOVERABLE";
    default: return NULL;
    }
}
#endif
