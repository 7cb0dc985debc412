from libc.stdint cimport int32_t, uint32_t, uint64_t

from pinwire._devices.engine cimport Outcome, Rows

cdef enum:
    TASK_BYTES = 64 << 10  # the most that one block of threads copies
    THREADS = 256
    MAX_TASKS = 1 << 17   # the size of the table, which is reused only after a wait
    MAX_HELD = 1 << 14    # the most tasks per launch, so the device starts while more are listed

# A `Rows` packed into 32 bytes, which is the form that the kernel reads.
cdef struct Task:
    char* target
    char* source
    int32_t target_step
    int32_t source_step
    uint32_t run
    uint32_t count

# One engine's tasks. All zeros is a table that has not been allocated.
cdef struct TaskTable:
    Task* tasks  # in pinned host memory
    uint32_t listed
    uint32_t launched

cdef class Kernel:
    cdef void* function
    cdef uint32_t state

    cdef bint is_ready(self) noexcept nogil
    cdef bint prepare(self, TaskTable* table) noexcept nogil
    cdef Outcome launch(self, TaskTable* table, void* stream) noexcept nogil

cdef bint list_tasks(TaskTable* table, Rows* rows, uint64_t* done) noexcept nogil

cdef enum:
    UNLOADED
    LOADING
    LOADED
    UNUSABLE
