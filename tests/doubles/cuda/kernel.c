/* pinwire's one kernel, by what its PTX is meant to do. Only hardware runs the PTX itself. */
#include "double.h"

struct task {
    CUdeviceptr target, source;
    int32_t target_step, source_step;
    uint32_t run, count;
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER(CONTEXT);
    REQUIRE(!double_switch("NO_COMPILER", 0), JIT_COMPILER_NOT_FOUND);
    REQUIRE(strstr(image, ".entry copy_tasks("), INVALID_PTX);
    wait_for_device();
    *module = (CUmodule)current();
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER(CONTEXT);
    REQUIRE(!strcmp(name, "copy_tasks"), NOT_FOUND);
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

static bool is_reachable(struct range *range, bool writes) {
    if (!range || !((writes ? range->writers : range->readers) >> current()->device & 1))
        return false;
    return IS_HOST(range) || !range->context || range->context == current();
}

/* Unlike a copy, a kernel is refused nothing: a bad address ends the context. */
static struct side side_of(CUdeviceptr address, int32_t step, const struct task *task, bool writes) {
    for (uint32_t row = 0; row < task->count && !sticky; row++) {
        CUdeviceptr at = address + (int64_t)row * step, end = at + task->run;
        while (at < end && is_reachable(FIND(at), writes))
            at = FIND(at)->base + FIND(at)->size;
        if (at < end) {
            double_violation("a kernel cannot reach %#llx", at);
            sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
        }
    }
    return (struct side){address, (int64_t)step, sticky ? 0 : FIND(address)->id};
}

bool is_task_intact(struct work *work) {
    bool intact = FIND(work->task) && !memcmp(work->task, work->staged, sizeof(struct task));
    if (!intact)
        double_violation("a kernel's table was changed or freed before the kernel ran");
    return intact;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    REQUIRE((CUcontext)function == current(), INVALID_HANDLE);
    REQUIRE(blocks && blocks_y * blocks_z * threads_y * threads_z == 1, INVALID_VALUE);
    REQUIRE(4 <= threads && threads <= 1024 && !shared && !extra, INVALID_VALUE);
    const struct task *task = *(struct task **)arguments[0];
    for (; blocks-- && !sticky; task++) {
        REQUIRE(FIND(task) && IS_HOST(FIND(task)), ILLEGAL_ADDRESS);
        enqueue(stream, (struct work){
            .target = side_of(task->target, task->target_step, task, true),
            .source = side_of(task->source, task->source_step, task, false),
            .width = task->run, .height = task->count, .task = task,
            .staged = memcpy(malloc(sizeof *task), task, sizeof *task),
        });
    }
    return CUDA_SUCCESS;
}
