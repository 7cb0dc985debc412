/* GDRCopy. As on its dma-buf back end, a mapping outlives its memory and nothing says so.
   The mapped addresses fault, so that only gdr_copy_to_mapping can use them. */
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "control.h"

#define GPU_PAGE 65536
#define ENTER() \
    do { \
        int status = double_enter(__func__); \
        if (status) \
            return status; \
    } while (0)
#define DEMAND(condition) \
    do { \
        if (!(condition)) { \
            double_violation("%s needs %s", __func__, #condition); \
            return EINVAL; \
        } \
    } while (0)

struct session {
    int pins;
};
struct pin {
    struct session *session;
    uint64_t address, id;
    size_t size;
    char *mapped;
};
typedef struct {
    struct pin *pin;
} handle;

static uint64_t (*id_of)(uint64_t address, bool *is_plain);
static void (*store)(uint64_t address, const void *bytes, size_t size);

void gdr_runtime_get_version(int *major, int *minor) {
    *major = 2;
    *minor = 6;
}

struct session *gdr_open(void) {
    if (double_enter(__func__) || double_switch("NO_GDRDRV", 0))
        return NULL;
    double_add("sessions", 1);
    return calloc(1, sizeof(struct session));
}

int gdr_close(struct session *session) {
    ENTER();
    DEMAND(!session->pins);
    free(session);
    double_add("sessions", -1);
    return 0;
}

int gdr_pin_buffer(struct session *session, unsigned long address, size_t size, uint64_t token,
                   uint32_t space, handle *made) {
    ENTER();
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    DEMAND(cuda && size && !token && !space);
    id_of = dlsym(cuda, "double_buffer_id");
    store = dlsym(cuda, "double_store");
    bool is_plain;
    uint64_t id = id_of(address, &is_plain);
    DEMAND(id && id == id_of(address + size - 1, &is_plain));
    if (!is_plain)
        return EINVAL;
    made->pin = malloc(sizeof(struct pin));
    *made->pin = (struct pin){session, address, id, size, NULL};
    session->pins++;
    double_add("pins", 1);
    return 0;
}

int gdr_unpin_buffer(struct session *session, handle given) {
    ENTER();
    DEMAND(given.pin->session == session && !given.pin->mapped);
    free(given.pin);
    session->pins--;
    double_add("pins", -1);
    return 0;
}

int gdr_map(struct session *session, handle given, void **mapped, size_t size) {
    ENTER();
    struct pin *pin = given.pin;
    DEMAND(pin->session == session && !pin->mapped);
    DEMAND(pin->address % GPU_PAGE == 0 && size == pin->size);
    *mapped = pin->mapped = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return 0;
}

int gdr_unmap(struct session *session, handle given, void *mapped, size_t size) {
    ENTER();
    struct pin *pin = given.pin;
    DEMAND(pin->session == session && mapped && mapped == pin->mapped && size == pin->size);
    munmap(mapped, size);
    pin->mapped = NULL;
    return 0;
}

int gdr_copy_to_mapping(handle given, char *place, const void *bytes, size_t size) {
    ENTER();
    struct pin *pin = given.pin;
    bool is_plain;
    DEMAND(pin->mapped && pin->mapped <= place && place + size <= pin->mapped + pin->size);
    DEMAND(id_of(pin->address, &is_plain) == pin->id);
    store(pin->address + (place - pin->mapped), bytes, size);
    return 0;
}
