"""Copies and IPC mappings for one AMD GPU.

Each queued copy has a signal of its own. A shared signal could not tell which copies are still
running after a failure, and without PCIe atomics the runtime overwrites a signal instead of
decrementing it. The driver has only about 4,000 events for a process's signals, so the engine waits
when MAX_SIGNALS are in use. Copies that are contiguous on both sides are merged, and share a
signal.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, p_void, pointer, size_t
from cython.cimports.libc.stdint import INT64_MAX, UINT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._devices.engine import (
    BOUNCE_SIZE,
    DOWNLOAD,
    NEEDS_BOUNCE,
    NO_DEVICE_MEMORY,
    UPLOAD,
    WITHIN,
    Engine,
    Outcome,
    Rows,
    outcome_of,
)
from cython.cimports.pinwire._devices.rocm import allocation_ids, calls
from cython.cimports.pinwire._devices.rocm.engine import MAX_SIGNALS, AllocationBounds
from cython.cimports.pinwire._linux import fork
from cython.cimports.posix import mman


@cython.final
@cython.cclass
class RocmEngine(Engine):
    def __init__(self, backend: object, functions: dict, gpu: uint64_t, cpu: uint64_t) -> None:
        """`functions` has the address of each of the runtime's calls, by name."""
        self.backend, self.gpu, self.cpu = backend, gpu, cpu
        self.fork_generation = fork.generation
        at: size_t = functions["hsa_amd_pointer_info"]
        self.pointer_info = cast(calls.amd_pointer_info, at)
        at = functions["hsa_memory_copy"]
        self.blocking_copy = cast(calls.memory_copy, at)
        at = functions["hsa_amd_memory_async_copy"]
        self.async_copy = cast(calls.amd_memory_async_copy, at)
        at = functions["hsa_signal_create"]
        self.create_signal = cast(calls.signal_create, at)
        at = functions["hsa_signal_destroy"]
        self.destroy_signal = cast(calls.signal_destroy, at)
        at = functions["hsa_signal_store_screlease"]
        self.set_signal = cast(calls.signal_store_screlease, at)
        at = functions["hsa_signal_wait_scacquire"]
        self.wait_for_signal = cast(calls.signal_wait_scacquire, at)
        at = functions["hsa_amd_memory_unlock"]
        self.unlock = cast(calls.amd_memory_unlock, at)
        at = functions["hsa_amd_ipc_memory_attach"]
        self.attach = cast(calls.amd_ipc_memory_attach, at)
        at = functions["hsa_amd_ipc_memory_detach"]
        self.detach = cast(calls.amd_ipc_memory_detach, at)
        at = functions["hsa_amd_memory_lock"]
        lock = cast(calls.amd_memory_lock, at)

        rights = mman.PROT_READ | mman.PROT_WRITE
        bounce = mman.mmap(NULL, BOUNCE_SIZE, rights, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
        if bounce == mman.MAP_FAILED:
            raise MemoryError(f"cannot allocate a bounce buffer for {backend.device}")
        self.bounce = cast(p_char, bounce)
        on_device: p_char = NULL
        with cython.nogil:
            status = lock(bounce, BOUNCE_SIZE, address(self.gpu), 1, address(on_device))
        if status:
            raise backend.error("hsa_amd_memory_lock", status)
        self.bounce_on_device = on_device

    def __dealloc__(self) -> None:
        if self.fork_generation != fork.generation:
            return
        self.finish()
        for index in range(self.created):
            self.destroy_signal(self.signals[index])
        if self.bounce_on_device != NULL:
            self.unlock(self.bounce)
        if self.bounce != NULL:
            mman.munmap(self.bounce, BOUNCE_SIZE)

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        if self.fork_generation != fork.generation:
            return checked("a copy in a forked child", calls.STATUS_ERROR)
        extents = cython.declare(AllocationBounds[2])
        extents[0] = extents[1] = AllocationBounds(NULL, NULL)
        run, count = rows.run, rows.count
        if rows.target_step == rows.source_step == cast(int64_t, run):
            run, count = run * count, 1
        row: int64_t
        for row in range(cast(int64_t, count)):
            target = rows.target + row * rows.target_step
            source = rows.source + row * rows.source_step
            outcome = self.copy_run(target, source, run, direction, extents)
            if outcome.code:
                earlier = self.finish()
                return earlier if earlier.code else outcome
        return checked(NULL, 0)

    def finish(self) -> Outcome:
        failure: cython.int = 0
        if self.fork_generation != fork.generation:
            return checked("a copy in a forked child", calls.STATUS_ERROR)
        last = self.queue_held()
        while self.busy:  # wait for the newest first, since the others have usually ended by then
            value = self.wait_for_signal(
                self.signals[self.busy - 1],
                calls.SIGNAL_CONDITION_LT,
                1,
                UINT64_MAX,
                calls.WAIT_STATE_BLOCKED,
            )
            if value < 0:
                failure = -1
            if value < 1:  # a wait may end early
                self.busy -= 1
        return checked("hsa_amd_memory_async_copy", failure) if failure else last

    def copy_run(
        self,
        target: p_char,
        source: p_char,
        size: uint64_t,
        direction: cython.int,
        extents: pointer[AllocationBounds],
    ) -> Outcome:
        """Copies one run, split at the ends of allocations.

        The runtime would treat a range that runs past an allocation as host memory.
        """
        outcome = checked(NULL, 0)
        while size and not outcome.code:
            part: uint64_t = size
            if direction != DOWNLOAD:
                outcome = self.clip(target, address(part), extents)
            if direction != UPLOAD and not outcome.code:
                outcome = self.clip(source, address(part), extents + 1)
            if outcome.code:
                break
            if direction == WITHIN:
                outcome = self.hold(target, source, part, extents)
            else:
                outcome = self.start(target, source, part, direction)
            target, source, size = target + part, source + part, size - part
        return outcome

    def clip(
        self, start: p_char, size: pointer[uint64_t], extent: pointer[AllocationBounds]
    ) -> Outcome:
        """Shortens `size` to end within the allocation at `start`. `extent` caches the last one."""
        info = cython.declare(calls.PointerInfo)
        if not extent.low <= start < extent.high:
            info.size = cython.sizeof(info)
            status = self.pointer_info(start, address(info), NULL, NULL, NULL)
            if status:
                return checked("hsa_amd_pointer_info", status)
            extent.low, extent.high = NULL, NULL
            if info.type != calls.EXT_POINTER_TYPE_UNKNOWN:
                extent.low = info.agentBaseAddress
                extent.high = extent.low + info.sizeInBytes
            if not extent.low <= start < extent.high:
                return checked("hsa_amd_pointer_info", calls.STATUS_ERROR_INVALID_ALLOCATION)
        size[0] = min(size[0], cast(uint64_t, extent.high - start))
        return checked(NULL, 0)

    def hold(
        self, target: p_char, source: p_char, size: uint64_t, extents: pointer[AllocationBounds]
    ) -> Outcome:
        """Holds a copy back, so that the next one can be merged with it if they are contiguous."""
        held = address(self.held)
        follows: bint = held.run != 0 and (
            target == held.target + held.run and source == held.source + held.run
        )
        if follows and target != extents[0].low and source != extents[1].low:
            held.run += size
            return checked(NULL, 0)
        outcome = self.queue_held()
        if not outcome.code:
            held.target, held.source, held.run = target, source, size
        return outcome

    def queue_held(self) -> Outcome:
        held = self.held
        self.held = Rows(NULL, 0, NULL, 0, 0, 1)
        if not held.run:
            return checked(NULL, 0)
        return self.queue(held.target, self.gpu, held.source, self.gpu, held.run)

    def start(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        """Starts a copy to or from the host. It blocks unless the host side is in `bounce`."""
        offset = cast(size_t, source if direction == UPLOAD else target) - cast(size_t, self.bounce)
        if offset >= BOUNCE_SIZE:
            outcome = checked("hsa_memory_copy", self.blocking_copy(target, source, size))
            if outcome.code == calls.STATUS_ERROR:  # the status for memory that it cannot lock
                outcome.meaning = NEEDS_BOUNCE
            return outcome
        if direction == UPLOAD:
            return self.queue(target, self.gpu, self.bounce_on_device + offset, self.cpu, size)
        return self.queue(self.bounce_on_device + offset, self.cpu, source, self.gpu, size)

    def queue(
        self,
        target: p_char,
        target_agent: uint64_t,
        source: p_char,
        source_agent: uint64_t,
        size: uint64_t,
    ) -> Outcome:
        if self.busy == MAX_SIGNALS:
            outcome = self.finish()
            if outcome.code:
                return outcome
        if self.busy < self.created:
            self.set_signal(self.signals[self.busy], 1)
        else:
            status = self.create_signal(1, 0, NULL, address(self.signals[self.created]))
            if status:
                return checked("hsa_signal_create", status)
            self.created += 1
        signal = self.signals[self.busy]
        status = self.async_copy(target, target_agent, source, source_agent, size, 0, NULL, signal)
        if not status:
            self.busy += 1
        return checked("hsa_amd_memory_async_copy", status)

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        """Always fails, since ROCm shares memory by IPC handle and never by descriptor."""
        return checked("hsa_amd_ipc_memory_create", calls.STATUS_ERROR_INVALID_ARGUMENT)

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        return allocation_ids.is_current(base, generation)

    def open(
        self,
        handle: p_char,
        handle_size: uint32_t,
        fd: cython.int,
        length: uint64_t,
        base: pointer[p_char],
    ) -> Outcome:
        aligned = cython.declare(calls.IpcHandle)
        if self.fork_generation != fork.generation:
            return checked("a mapping in a forked child", calls.STATUS_ERROR)
        if handle_size != cython.sizeof(aligned) or not 0 < length <= INT64_MAX:
            return checked("hsa_amd_ipc_memory_attach", calls.STATUS_ERROR_INVALID_ARGUMENT)
        memcpy(address(aligned), handle, handle_size)
        mapped: p_char = NULL
        status = self.attach(address(aligned), length, 1, address(self.gpu), address(mapped))
        if status:
            return checked("hsa_amd_ipc_memory_attach", status)
        # The runtime may map less than it was asked to, and still report the requested length. Only
        # a query of the last byte shows that.
        extent, size = AllocationBounds(NULL, NULL), length
        outcome = self.clip(mapped + (length - 1), address(size), address(extent))
        if outcome.code == calls.STATUS_ERROR_INVALID_ALLOCATION or (
            not outcome.code and extent.low != mapped
        ):
            outcome = checked("hsa_amd_ipc_memory_attach", calls.STATUS_ERROR_INVALID_ARGUMENT)
        if outcome.code:
            self.detach(mapped)
        else:
            base[0] = mapped
        return outcome

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        if self.fork_generation == fork.generation:
            self.detach(cast(p_void, base))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def checked(call: cython.p_const_char, status: cython.int) -> Outcome:
    outcome = outcome_of(call, status)
    if status == calls.STATUS_ERROR_OUT_OF_RESOURCES:
        outcome.meaning = NO_DEVICE_MEMORY
    return outcome
