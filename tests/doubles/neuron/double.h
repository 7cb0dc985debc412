/* What the files of the libnrt double share. No package carries the vendor's header. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "control.h"

enum { SUCCESS, FAILURE, INVALID, INVALID_HANDLE, RESOURCE, UNINITIALIZED = 13, CLOSED };

/* A tensor's address faults; its bytes lie elsewhere. */
typedef struct tensor {
    uint64_t mark; /* not a pointer, so that a handle is told from the address of one */
    uintptr_t address;
    size_t size;
    unsigned char *bytes;
    int core; /* -1 for the host */
    struct tensor *whole; /* for a slice */
    int slices;
} Tensor;

#pragma GCC visibility push(hidden)
/* Counts the call and takes the lock, which `leave` gives back. Returns the status to fail with. */
int enter(const char *call);
int leave(int status);
/* The number of cores that nrt_init reserved. */
extern int reserved_cores;

/* The live tensor that holds the whole range, or NULL. */
Tensor *tensor_at(uintptr_t address, size_t size);
/* Reports a violation for anything but a live handle. */
bool is_live(const Tensor *tensor, const char *call);
/* Copies into a tensor's bytes or out of them. They are stored scrambled, so that untouched pages
   read as junk and cost nothing. */
void scramble(void *target, const void *source, size_t size);
#pragma GCC visibility pop
