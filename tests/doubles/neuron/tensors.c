/* Allocation. The kernel chooses the addresses, and so gives a freed one out again at once. */
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "double.h"

#define MARK UINT64_C(0xdeadd00bdeadd00b)
enum { PLACEMENT_DEVICE, PLACEMENT_HOST };

static void *by_address, *by_handle;
static size_t used[128];

static int order_ranges(const void *first, const void *second) {
    const Tensor *left = first, *right = second;
    if (left->address < right->address)
        return -(right->address - left->address >= left->size);
    return left->address - right->address >= right->size;
}

static int order_handles(const void *first, const void *second) {
    return ((uintptr_t)first > (uintptr_t)second) - ((uintptr_t)first < (uintptr_t)second);
}

Tensor *tensor_at(uintptr_t address, size_t size) {
    Tensor **found = tfind(&(Tensor){.address = address, .size = 1}, &by_address, order_ranges);
    return found && size <= (*found)->size - (address - (*found)->address) ? *found : NULL;
}

bool is_live(const Tensor *tensor, const char *call) {
    if (tfind(tensor, &by_handle, order_handles))
        return true;
    double_violation("%s was given %p, which is not a live tensor", call, (void *)tensor);
    return false;
}

int nrt_tensor_allocate(int placement, int core, size_t size, const char *name, Tensor **result) {
    (void)name;
    int status = enter(__func__);
    if (status)
        return leave(status);
    if (!size)
        double_violation("a tensor of no bytes");
    bool on_device = placement == PLACEMENT_DEVICE && core >= 0 && core < reserved_cores;
    if (!size || !result || !(on_device || (placement == PLACEMENT_HOST && core == -1)))
        return leave(INVALID);
    size_t capacity = double_switch("MEMORY", 16L << 30);
    if (size > capacity || (on_device && used[core] > capacity - size))
        return leave(RESOURCE);
    void *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED)
        return leave(RESOURCE);
    Tensor *tensor = malloc(sizeof *tensor);
    unsigned char *bytes = calloc(size, 1);
    if (!tensor || !bytes) {
        free(tensor);
        free(bytes);
        munmap(address, size);
        return leave(RESOURCE);
    }
    *tensor = (Tensor){MARK, (uintptr_t)address, size, bytes, core, NULL, 0};
    if (!tsearch(tensor, &by_address, order_ranges) || !tsearch(tensor, &by_handle, order_handles))
        abort();
    if (on_device)
        used[core] += size;
    double_add("allocations", 1);
    double_add("bytes", size);
    *result = tensor;
    return leave(SUCCESS);
}

int nrt_tensor_allocate_slice(Tensor *whole, size_t offset, size_t size, const char *name,
                              Tensor **result) {
    (void)name;
    int status = enter(__func__);
    if (status)
        return leave(status);
    if (!is_live(whole, __func__) || offset > whole->size || size > whole->size - offset)
        return leave(INVALID);
    Tensor *slice = *result = malloc(sizeof *slice);
    *slice = (Tensor){MARK, whole->address + offset, size, whole->bytes + offset, whole->core, whole, 0};
    whole->slices++;
    tsearch(slice, &by_handle, order_handles);
    double_add("handles", 1);
    return leave(SUCCESS);
}

/* It cannot report a failure, so an injected one is ignored. The handle is left dangling. */
void nrt_tensor_free(Tensor **handle) {
    enter(__func__);
    if ((uintptr_t)*handle == MARK) {
        double_violation("nrt_tensor_free was given a handle, not the address of one");
    } else if (!is_live(*handle, __func__)) {
    } else if ((*handle)->slices) {
        double_violation("a tensor is freed before its slices");
    } else if ((*handle)->whole) {
        tdelete(*handle, &by_handle, order_handles);
        (*handle)->whole->slices--;
        double_add("handles", -1);
        free(*handle);
    } else {
        Tensor *tensor = *handle;
        tdelete(tensor, &by_address, order_ranges);
        tdelete(tensor, &by_handle, order_handles);
        if (tensor->core >= 0)
            used[tensor->core] -= tensor->size;
        double_add("allocations", -1);
        double_add("bytes", -(long)tensor->size);
        munmap((void *)tensor->address, tensor->size);
        free(tensor->bytes);
        free(tensor);
    }
    leave(SUCCESS);
}

void *nrt_tensor_get_va(const Tensor *tensor) {
    bool known = !enter(__func__) && is_live(tensor, __func__) && !double_switch("NO_ADDRESS", 0);
    void *address = known ? (void *)tensor->address : NULL;
    leave(SUCCESS);
    return address;
}

size_t nrt_tensor_get_size(const Tensor *tensor) {
    size_t size = !enter(__func__) && is_live(tensor, __func__) ? tensor->size : 0;
    leave(SUCCESS);
    return size;
}
