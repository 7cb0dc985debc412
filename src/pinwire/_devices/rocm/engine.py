"""Copies, pins and IPC mappings for one AMD GPU."""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, p_void, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._devices import table
from cython.cimports.pinwire._devices.engine import (
    BOUNCE_SIZE,
    DOWNLOAD,
    NEEDS_BOUNCE,
    UPLOAD,
    Engine,
    Outcome,
    Release,
    Rows,
)
from cython.cimports.pinwire._devices.rocm import allocation_ids, calls, streams
from cython.cimports.pinwire._devices.rocm.calls import PointerInfo, checked, hsa
from cython.cimports.pinwire._devices.rocm.engine import MAX_REMEMBERED, AllocationBounds
from cython.cimports.pinwire._devices.rocm.queue import CopyQueue
from cython.cimports.pinwire._devices.rocm.streams import Fence, Managed
from cython.cimports.pinwire._devices.rows import has_pitches, simplify
from cython.cimports.pinwire._devices.table import RangeEntry, RangeTable
from cython.cimports.posix import mman

# What any engine has pinned, each with the GPUs' address for it as its handle. The runtime cannot
# be asked, since it reports some pinned memory as unknown.
pins = cython.declare(RangeTable)


@cython.final
@cython.no_gc_clear
@cython.cclass
class RocmEngine(Engine):
    def __init__(self, backend: object, fence: Fence, gpu: uint64_t, cpu: uint64_t) -> None:
        self.backend, self.fence, self.queue = backend, fence, CopyQueue(gpu, cpu)
        self.pins_host = self.maps_hidden = True
        rights = mman.PROT_READ | mman.PROT_WRITE
        bounce = mman.mmap(NULL, BOUNCE_SIZE, rights, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
        if bounce == mman.MAP_FAILED:
            raise MemoryError(f"cannot allocate a bounce buffer for {backend.device}")
        self.bounce = cast(p_char, bounce)
        locked: p_char = NULL
        with cython.nogil:
            status = hsa.amd_memory_lock(bounce, BOUNCE_SIZE, address(gpu), 1, address(locked))
        if status:
            raise backend.error("hsa_amd_memory_lock", status)
        self.bounce_on_device = locked

    def __dealloc__(self) -> None:
        if calls.is_inherited():
            return
        if self.bounce_on_device != NULL:
            self.queue.finish()
            hsa.amd_memory_unlock(self.bounce)
        if self.bounce != NULL:
            mman.munmap(self.bounce, BOUNCE_SIZE)

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        if calls.is_inherited():
            return checked("a copy in a forked child", calls.STATUS_ERROR)
        left = rows[0]
        if not left.run or not left.count:
            return checked(NULL, 0)
        simplify(address(left))
        self.has_written |= direction != DOWNLOAD
        if left.count > 1 and self.copy_rectangle(left, direction):
            return checked(NULL, 0)
        row: int64_t
        for row in range(cast(int64_t, left.count)):
            target = left.target + row * left.target_step
            source = left.source + row * left.source_step
            outcome = self.copy_run(target, source, left.run, direction)
            if outcome.code:
                earlier = self.finish()
                return earlier if earlier.code else outcome
        return checked(NULL, 0)

    def flush(self) -> Outcome:
        return self.queue.flush()

    def finish(self) -> Outcome:
        if calls.is_inherited():
            return checked("a copy in a forked child", calls.STATUS_ERROR)
        outcome = self.queue.finish()
        if self.has_written and not outcome.code:
            outcome = self.fence.acquire()
        self.has_written, self.lookups = False, 0
        return outcome

    def copy_rectangle(self, rows: Rows, direction: cython.int) -> bint:
        """Starts one 2-D copy, or returns False if the rows do not suit that."""
        if not has_pitches(address(rows), INT64_MAX):
            return False
        sides = cython.declare(pointer[p_char][2], [address(rows.target), address(rows.source)])
        is_managed: bint = False
        for side in range(2):
            step: int64_t = rows.source_step if side else rows.target_step
            span: uint64_t = (rows.count - 1) * step + rows.run
            size = span
            if direction == (UPLOAD if side else DOWNLOAD):
                sides[side][0] = self.on_device(sides[side][0], span)
            elif self.clip(sides[side][0], address(size), address(is_managed)).code:
                return False
            if size < span or sides[side][0] == NULL or is_managed:
                return False
        return self.queue.add_rectangle(address(rows), direction)

    def copy_run(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        """Copies one run, split at the ends of allocations. It blocks if the host's is not pinned.

        The runtime would treat a range that runs past an allocation as host memory. Managed memory
        is unpinned host memory, as far as HSA knows.
        """
        outcome = checked(NULL, 0)
        while size and not outcome.code:
            part: uint64_t = size
            is_managed: bint = False
            if direction != DOWNLOAD:
                outcome = self.clip(target, address(part), address(is_managed))
            if direction != UPLOAD and not outcome.code:
                outcome = self.clip(source, address(part), address(is_managed))
            if outcome.code:
                break
            to: p_char = self.on_device(target, part) if direction == DOWNLOAD else target
            origin: p_char = self.on_device(source, part) if direction == UPLOAD else source
            if to != NULL and origin != NULL and not is_managed:
                outcome = self.queue.add(to, origin, part, direction)
            else:
                outcome = checked("hsa_memory_copy", hsa.memory_copy(target, source, part))
                if outcome.code == calls.STATUS_ERROR:  # the status for memory that it cannot lock
                    outcome.meaning = NEEDS_BOUNCE
            target, source, size = target + part, source + part, size - part
        return outcome

    def clip(self, start: p_char, size: pointer[uint64_t], is_managed: pointer[bint]) -> Outcome:
        """Shortens `size` to end within the allocation at `start`. Sets the flag if it is true."""
        entry = allocation_ids.entry_at(cast(uint64_t, start))
        low = cast(p_char, entry.base)
        bounds = AllocationBounds(low, low + entry.length, False)
        outcome = checked(NULL, 0) if entry.length else self.ask_runtime(start, address(bounds))
        if not outcome.code:
            size[0] = min(size[0], cast(uint64_t, bounds.high - start))
            is_managed[0] |= bounds.is_managed
        return outcome

    def ask_runtime(self, start: p_char, bounds: pointer[AllocationBounds]) -> Outcome:
        count: uint64_t = min(self.lookups, cast(uint64_t, MAX_REMEMBERED))
        age: uint64_t
        for age in range(count):
            bounds[0] = self.remembered[(self.lookups - 1 - age) % MAX_REMEMBERED]
            if bounds.low <= start < bounds.high:
                return checked(NULL, 0)
        info = cython.declare(PointerInfo)
        managed = cython.declare(Managed)
        outcome = describe(start, address(info))
        is_foreign: bint = outcome.code or info.agentOwner != self.queue.gpu
        if is_foreign and streams.describe_managed(start, address(managed)):
            bounds[0] = AllocationBounds(managed.base, managed.base + managed.length, True)
        elif outcome.code:
            return outcome
        else:
            low = info.agentBaseAddress
            bounds[0] = AllocationBounds(low, low + info.sizeInBytes, False)
            if info.type == calls.EXT_POINTER_TYPE_HSA_VMEM:
                return outcome  # these bounds hold for this address alone
        self.remembered[self.lookups % MAX_REMEMBERED] = bounds[0]
        self.lookups += 1
        return checked(NULL, 0)

    def on_device(self, host: p_char, size: uint64_t) -> p_char:
        """Returns the GPU's address for host memory, or NULL unless all of it is pinned."""
        offset: uint64_t = cast(uint64_t, host) - cast(uint64_t, self.bounce)
        if offset < BOUNCE_SIZE:
            return self.bounce_on_device + offset
        pinned = table.look_up(address(pins), cast(uint64_t, host), 1)
        offset = cast(uint64_t, host) - pinned.base
        if pinned.handle == NULL or size > pinned.length - offset:
            return NULL
        return cast(p_char, pinned.handle) + offset

    def pin(self, base: p_char, length: uint64_t, undo: pointer[Release]) -> Outcome:
        pinned = cast(pointer[RangeEntry], calloc(1, sizeof(RangeEntry)))
        status: cython.int = calls.STATUS_ERROR_OUT_OF_RESOURCES
        if pinned != NULL and not calls.is_inherited():
            pinned.base, pinned.length = cast(uint64_t, base), length
            locked = cast(pointer[p_char], address(pinned.handle))
            status = hsa.amd_memory_lock(base, length, NULL, 0, locked)
            if not status and not table.insert(address(pins), pinned):
                hsa.amd_memory_unlock(base)
                status = calls.STATUS_ERROR_OUT_OF_RESOURCES
        if status:
            free(pinned)
        else:
            undo[0] = Release(unpin_and_unmap, pinned)
        return checked("hsa_amd_memory_lock", status)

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
        if calls.is_inherited():
            return checked("a mapping in a forked child", calls.STATUS_ERROR)
        if handle_size != sizeof(aligned) or not 0 < length <= INT64_MAX:
            return checked("hsa_amd_ipc_memory_attach", calls.STATUS_ERROR_INVALID_ARGUMENT)
        memcpy(address(aligned), handle, handle_size)
        mapped: p_char = NULL
        gpu = address(self.queue.gpu)
        status = hsa.amd_ipc_memory_attach(address(aligned), length, 1, gpu, address(mapped))
        if status:
            return checked("hsa_amd_ipc_memory_attach", status)
        # The runtime may map less than it was asked to, and still report the requested length. Only
        # a query of the last byte shows that.
        info = cython.declare(PointerInfo)
        outcome = describe(mapped + (length - 1), address(info))
        if outcome.code == calls.STATUS_ERROR_INVALID_ALLOCATION or (
            not outcome.code and info.agentBaseAddress != mapped
        ):
            outcome = checked("hsa_amd_ipc_memory_attach", calls.STATUS_ERROR_INVALID_ARGUMENT)
        if outcome.code:
            hsa.amd_ipc_memory_detach(mapped)
        else:
            allocation_ids.add_mapping(mapped, length)
            base[0] = mapped
        return outcome

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        if not calls.is_inherited():
            allocation_ids.on_free(base, NULL)
            hsa.amd_ipc_memory_detach(base)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def describe(start: p_char, info: pointer[PointerInfo]) -> Outcome:
    """Asks the runtime about an address, and fails unless an allocation holds it."""
    info.size = sizeof(PointerInfo)
    status = hsa.amd_pointer_info(start, info, NULL, NULL, NULL)
    if not status and (
        info.type == calls.EXT_POINTER_TYPE_UNKNOWN
        or cast(uint64_t, start - info.agentBaseAddress) >= info.sizeInBytes
    ):
        status = calls.STATUS_ERROR_INVALID_ALLOCATION
    return checked("hsa_amd_pointer_info", status)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unpin_and_unmap(pinned: p_void, base: p_char, length: uint64_t) -> cython.void:
    table.remove(address(pins), cast(pointer[RangeEntry], pinned))
    free(pinned)
    if not hsa.amd_memory_unlock(base):
        mman.munmap(base, length)
