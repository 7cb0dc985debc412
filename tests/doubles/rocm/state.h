/* What the parts of the ROCm double share. One lock guards all of it. */
#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

#define PAGE 4096ul
#define ROUND_UP(size) (((size) + PAGE - 1) & ~(PAGE - 1))
#define INVALID_ARGUMENT HSA_STATUS_ERROR_INVALID_ARGUMENT
#define INVALID_ALLOCATION HSA_STATUS_ERROR_INVALID_ALLOCATION
#define INVALID_AGENT HSA_STATUS_ERROR_INVALID_AGENT
#define OUT_OF_RESOURCES HSA_STATUS_ERROR_OUT_OF_RESOURCES

/* A device is its number in this process, or one of these. */
enum { CPU = -1, HIDDEN = -2, NO_AGENT = -3 };

/* The page before an allocation's bytes in its owner's file, which importers map too. */
struct header {
    uint64_t address, size, serial;
    uint64_t next; /* the offset of the next exported allocation in the same bucket */
    int physical;
    _Atomic int freed, importers;
};

struct notice {
    struct notice *next;
    hsa_amd_deallocation_callback_t callback;
    void *pointer, *data;
};

/* A range of addresses as devices see them. */
struct block {
    char *address, *bytes; /* `bytes` is where the double itself reads and writes */
    size_t size, span;     /* as requested, and as reserved */
    size_t claimed;        /* for an import: the length that its importer gave */
    hsa_amd_pointer_type_t type;
    size_t chunk;          /* for mapped virtual memory: the size of each of its chunks */
    long written_in;       /* the device's count of acquires, plus 1, at HSA's last copy into it */
    int device;
    int managed_on; /* for managed memory: the ordinal of its device, plus 1 */
    unsigned reach; /* a bit for each device that may touch it */
    uint64_t offset; /* of its header in the file */
    bool exported, is_shared; /* the second for a pin of shared memory */
    struct notice *notices;
    char *host; /* for a pin: the pointer that was locked */
    struct block *next;
};

void take_lock(void);
void drop_lock(int *unused);
#define LOCKED __attribute__((cleanup(drop_lock))) int held = (take_lock(), 0)
hsa_status_t usable(void);
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define ENTER TRY(double_enter(__func__)); TRY(usable()); LOCKED
/* A call that releases something does so even when it is made to fail, and returns `injected`. */
#define ENTER_RELEASE int injected = double_enter(__func__); TRY(usable()); LOCKED

int device_count(void);
int physical_of(int device);
int device_of(hsa_agent_t agent);
hsa_agent_t agent_of(int device);
int pool_device(hsa_amd_memory_pool_t pool);
bool in_child(void);
hsa_status_t reach_of(size_t count, const hsa_agent_t *agents, unsigned *reach);

#define BUCKETS 65536 /* offsets of exported allocations, by address, at the start of the file */
extern int memory_file;
extern uint64_t *buckets;
bool start_memory(void);
bool is_device_address(const void *address);
char *fresh_addresses(size_t size);
struct block *add_block(struct block block);
void remove_block(struct block *block);
struct block *find_block(const void *address);
struct header *header_of(struct block *block);
hsa_status_t allocate_on(int device, size_t size, void **pointer);
hsa_status_t free_block(void *pointer);

struct block *find_pin(const void *host, size_t size);
bool can_lock(const void *host, size_t size);
void withdraw(struct block *block);
void check_idle(struct block *block, const char *what);
/* The bytes behind a range that `device` is to touch. NULL, and a violation, if it may not. */
char *bytes_at(const void *address, size_t size, int device);

/* How often HIP has invalidated each device's caches. */
extern long acquires[];

/* Newer than Debian's headers. */
#define POINTER_TYPE_VMEM ((hsa_amd_pointer_type_t)6)
#define SYSTEM_INFO_DMABUF_SUPPORTED 0x204
hsa_status_t hsa_amd_portable_export_dmabuf(const void *, size_t, int *, uint64_t *);
hsa_status_t hsa_amd_portable_close_dmabuf(int);
