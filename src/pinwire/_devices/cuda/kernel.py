"""A kernel that does many small copies in one launch.

A copy by the driver costs about 4 µs however small it is, even in `cuMemcpyBatchAsync`. The kernel
is written in PTX, which the driver compiles, so building pinwire needs no CUDA toolkit.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.stdint import int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._devices.cuda import calls, streams
from cython.cimports.pinwire._devices.cuda.calls import cu, status
from cython.cimports.pinwire._devices.cuda.kernel import (
    LOADED,
    LOADING,
    MAX_HELD,
    MAX_TASKS,
    TASK_BYTES,
    THREADS,
    UNLOADED,
    UNUSABLE,
    Task,
    TaskTable,
)
from cython.cimports.pinwire._devices.engine import Outcome, Rows
from cython.cimports.pinwire._linux.atomics import load, replace, store

PTX = b"""
.version 7.0
.target sm_50
.address_size 64

// Block n does the Task number n. Each thread moves items of the widest size, up to 16 bytes,
// that divides both addresses, both steps and the run.
.visible .entry copy_tasks(.param .u64 tasks)
{
    .shared .align 8 .u64 task[4];
    .reg .pred over, is1, is2, is4, is8, is16;
    .reg .b32 item, items, threads, block, width, bits, per_row, row, column, run, count;
    .reg .b32 target_step, source_step, a, b, c, d;
    .reg .b64 target, source, from, to, offset;

    // The table lies in host memory, so only four threads read it.
    mov.u32 item, %tid.x;
    setp.ge.u32 over, item, 4;
    @over bra READ;
    mov.u32 block, %ctaid.x;
    ld.param.u64 from, [tasks];
    mad.wide.u32 from, block, 32, from;
    mad.wide.u32 from, item, 8, from;
    ld.volatile.u64 offset, [from];
    mov.u64 to, task;
    mad.wide.u32 to, item, 8, to;
    st.shared.u64 [to], offset;
READ:
    bar.sync 0;
    ld.shared.u64 target, [task];
    ld.shared.u64 source, [task + 8];
    ld.shared.v2.u32 {target_step, source_step}, [task + 16];
    ld.shared.v2.u32 {run, count}, [task + 24];

    or.b64 offset, target, source;
    cvt.u32.u64 bits, offset;
    or.b32 bits, bits, target_step;
    or.b32 bits, bits, source_step;
    or.b32 bits, bits, run;
    or.b32 bits, bits, 16;
    neg.s32 width, bits;
    and.b32 width, width, bits;
    setp.eq.u32 is1, width, 1;
    setp.eq.u32 is2, width, 2;
    setp.eq.u32 is4, width, 4;
    setp.eq.u32 is8, width, 8;
    setp.eq.u32 is16, width, 16;
    div.u32 per_row, run, width;
    mul.lo.u32 items, per_row, count;
    mov.u32 threads, %ntid.x;

NEXT:
    setp.ge.u32 over, item, items;
    @over ret;
    div.u32 row, item, per_row;
    mul.lo.u32 column, row, per_row;
    sub.u32 column, item, column;
    mad.wide.u32 from, column, width, source;
    mad.wide.s32 from, row, source_step, from;
    mad.wide.u32 to, column, width, target;
    mad.wide.s32 to, row, target_step, to;
    @is16 ld.global.v4.u32 {a, b, c, d}, [from];
    @is16 st.global.v4.u32 [to], {a, b, c, d};
    @is8 ld.global.v2.u32 {a, b}, [from];
    @is8 st.global.v2.u32 [to], {a, b};
    @is4 ld.global.u32 a, [from];
    @is4 st.global.u32 [to], a;
    @is2 ld.global.u16 a, [from];
    @is2 st.global.u16 [to], a;
    @is1 ld.global.u8 a, [from];
    @is1 st.global.u8 [to], a;
    add.u32 item, item, threads;
    bra NEXT;
}
"""
image = cython.declare(p_char, PyBytes_AS_STRING(PTX))


@cython.final
@cython.cclass
class Kernel:
    """The copy kernel in one context. A thread must enter that context to prepare or launch it."""

    def forbid(self) -> None:
        """Disables the kernel for good, since it cannot reach the memory of other contexts."""
        store(address(self.state), UNUSABLE)

    def is_ready(self) -> bint:
        return load(address(self.state)) == LOADED

    def prepare(self, table: pointer[TaskTable]) -> bint:
        """Loads the kernel and allocates the table. Returns False if the driver must do the copies.

        Loading waits for all the work on the device, so it is put off while the default stream
        is busy. It fails where the driver was installed without its compiler.
        """
        state = address(self.state)
        if load(state) == UNLOADED and streams.default_stream_is_idle():  # noqa: SIM102
            if replace(state, UNLOADED, LOADING) == UNLOADED:
                module: p_void = NULL
                code = cu.cuModuleLoadData(address(module), image)
                code = code or cu.cuModuleGetFunction(address(self.function), module, "copy_tasks")
                replace(state, LOADING, UNUSABLE if code else LOADED)
        if not self.is_ready():
            return False
        tasks: p_void = table.tasks
        size = MAX_TASKS * sizeof(Task)
        if tasks == NULL and cu.cuMemHostAlloc(
            address(tasks), size, calls.CU_MEMHOSTALLOC_PORTABLE
        ):
            return False
        table.tasks = cast(pointer[Task], tasks)
        return True

    def launch(self, table: pointer[TaskTable], stream: p_void) -> Outcome:
        """Starts the tasks that have been listed since the last launch."""
        first = table.tasks + table.launched
        argument: p_void = address(first)
        blocks, table.launched = table.listed - table.launched, table.listed
        code = cu.cuLaunchKernel(
            self.function, blocks, 1, 1, THREADS, 1, 1, 0, stream, address(argument), NULL
        )
        return status("cuLaunchKernel", code)


def list_tasks(table: pointer[TaskTable], rows: pointer[Rows], done: pointer[uint64_t]) -> bint:
    """Adds tasks for `rows` to the table. Returns False if it stopped because a launch is due.

    It advances `rows` past what it has listed. `done` counts the listed bytes of the first run.
    """
    fit: bint = cast(int32_t, rows.target_step) == rows.target_step
    fit &= cast(int32_t, rows.source_step) == rows.source_step
    max_rows: uint64_t = max(TASK_BYTES // rows.run, 1) if fit else 1
    while rows.count:
        if table.listed == MAX_TASKS or table.listed - table.launched == MAX_HELD:
            return False
        run: uint32_t = min(rows.run - done[0], cast(uint64_t, TASK_BYTES))
        count: int64_t = min(rows.count, max_rows)
        task: pointer[Task] = table.tasks + table.listed
        task[0] = Task(rows.target + done[0], rows.source + done[0], 0, 0, run, count)
        if count > 1:
            task.target_step, task.source_step = rows.target_step, rows.source_step
        table.listed += 1
        done[0] += run
        if done[0] == rows.run:
            rows.target += count * rows.target_step
            rows.source += count * rows.source_step
            rows.count, done[0] = rows.count - count, 0
    return True
