/* What the parts of the CUDA double share. One lock guards all of it. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control.h"

#define MOST_DEVICES 16
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define GRANULE ((size_t)2 << 20)
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))
#define REQUIRE(condition, status) \
    do { \
        if (!(condition)) \
            return CUDA_ERROR_##status; \
    } while (0)
#define TRY(call) \
    do { \
        CUresult failure = (call); \
        if (failure) \
            return failure; \
    } while (0)

/* context.c */

struct CUctx_st {
    int device, references;
    CUstream legacy, all; /* the second waits for every other, for cuCtxRecordEvent */
};
enum need { NOTHING, INIT, CONTEXT };
/* Opens an entry point, and holds the lock until it returns. */
#define ENTER(need) \
    __attribute__((cleanup(leave))) bool locked = false; \
    TRY(enter(__func__, need, &locked))
CUresult enter(const char *call, enum need need, bool *locked);
void leave(bool *locked);
CUcontext current(void);
extern int device_count, first_device;
extern CUresult sticky;
/* Lets other threads into the driver for a moment. */
void pause_unlocked(void);
/* Whether this process's `device` can reach memory on the device with that physical number. */
CUresult reach(int device, int physical);

/* ranges.c: all memory that the driver knows, by address */

enum kind { PLAIN, POOLED, MANAGED, IMPORTED, CHUNK, REGISTERED, HOST_ALLOCATED };
struct range {
    CUdeviceptr base;
    size_t size;
    enum kind kind;
    int physical;
    uint64_t id;
    unsigned char *bytes;
    CUcontext context;
    unsigned readers, writers; /* a bit for each device */
    bool watched;
    struct export *export;     /* PLAIN once exported, and IMPORTED */
    struct import *import;
    struct chunk *chunk;
    struct range *reservation;
};
struct table {
    struct range **at;
    size_t count;
};
extern struct table known;
struct range *overlapping(struct table *table, CUdeviceptr base, size_t size);
#define FIND(address) overlapping(&known, (CUdeviceptr)(address), 1)
#define IS_HOST(range) ((range)->kind >= REGISTERED)
struct range *insert(struct table *table, struct range range);
void erase(struct table *table, struct range *range);
/* Lists memory of the current context, under a new buffer id. */
struct range *record(enum kind kind, CUdeviceptr base, size_t size, void *bytes);

/* addresses.c: device addresses, on which the CPU faults */

enum space { OWN, MAPPED };
#define SPACE_SIZE ((size_t)128 << 30)
extern CUdeviceptr first_address;
bool start_addresses(void);
CUdeviceptr take_addresses(enum space space, size_t size, size_t alignment);
void return_addresses(enum space space, CUdeviceptr base, size_t size);
#define IS_DEVICE_ADDRESS(address) ((address) - first_address < 2 * SPACE_SIZE)

/* memory.c. Device bytes are stored XOR JUNK, so that untouched pages cost nothing but are junk. */

#define JUNK 0xA5
#define MOST_EXPORTS (1 << 20)
struct export {
    _Atomic uint64_t id; /* 0 once it is freed */
    _Atomic int importers;
    int physical;
    CUdeviceptr base;
    size_t size, offset;
};
/* A process's device memory: one sparse file, which importers map too. */
struct heap {
    unsigned char bytes[SPACE_SIZE];
    struct export exports[MOST_EXPORTS];
};
extern struct heap *heap;
extern int heap_fd;
bool start_heap(void);
size_t capacity(void);
CUresult charge(size_t size);
void refund(size_t size);

/* pins.c, ipc.c and vmm.c */

bool has_other_pages(struct range *range, CUdeviceptr address);
void withdraw(struct range *range);
bool is_stale(struct range *range);
bool is_shareable(struct chunk *chunk);

/* capture.c */

/* For a call that fails, and spoils the capture, unless its thread is in the relaxed mode. */
CUresult check_capture(void);
/* For one that does so in any mode. */
CUresult spoil_capture(void);
bool is_captured(CUstream stream);

/* streams.c, copies.c and kernel.c */

struct side {
    CUdeviceptr address;
    size_t pitch;
    uint64_t id; /* of the memory that was there when the work was queued; 0 if pageable */
};
struct work {
    struct side target, source; /* without a source, it fills with `byte` */
    size_t width, height;
    unsigned char byte;
    void *staged;
    const void *task; /* a kernel's, in host memory, of which `staged` is a copy */
    CUstream awaited; /* instead of copying, waits for that stream up to `until` */
    uint64_t until, order;
    struct work *next;
};
CUresult resolve(CUstream *stream);
void enqueue(CUstream stream, struct work work);
CUresult drain(CUstream stream);
void wait_for_device(void);
void perform(struct work *work);
bool is_task_intact(struct work *work);
