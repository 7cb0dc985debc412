"""Copies on a private stream, and maps other processes' memory, without the GIL."""

from contextlib import suppress

import cython
from cython import NULL, address, bint, cast, declare, p_char, p_int, p_void, pointer, sizeof
from cython.cimports.libc.stdint import intptr_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.cuda import calls, releases, streams
from cython.cimports.pinwire._devices.cuda.calls import cu, enter, leave, status
from cython.cimports.pinwire._devices.cuda.engine import FEW, MIN_LARGE
from cython.cimports.pinwire._devices.cuda.gdrcopy import MAX_WRITTEN, PAGE, Mappings
from cython.cimports.pinwire._devices.cuda.kernel import MAX_TASKS, Kernel, list_tasks
from cython.cimports.pinwire._devices.engine import (
    BOUNCE_SIZE,
    DOWNLOAD,
    IS_MAPPED,
    NEEDS_BOUNCE,
    UPLOAD,
    WITHIN,
    Engine,
    Locator,
    Outcome,
    Release,
    Rows,
)
from cython.cimports.pinwire._devices.rows import has_pitches, simplify
from cython.cimports.pinwire._linux import fork
from cython.cimports.posix.fcntl import F_SETFD, FD_CLOEXEC, fcntl

from pinwire.errors import UnavailableError


@cython.cclass
class CudaEngine(Engine):
    def __init__(self, backend: object, kernel: Kernel, context: int, max_pitch: int) -> None:
        self.backend, self.number, self.max_pitch = backend, backend.device.number, max_pitch
        self.context, self.kernel = cast(p_void, cast(intptr_t, context)), kernel
        self.pins_host = self.maps_hidden = True
        stream: p_void = NULL
        bounce: p_void = NULL
        mode: cython.int = 0
        with cython.nogil:
            outcome = enter(self.context, address(mode))
            if not outcome.code:
                code = cu.cuStreamCreate(address(stream), calls.CU_STREAM_NON_BLOCKING)
                outcome = status("cuStreamCreate", code)
                if not code:
                    self.stream = stream
                    flags = calls.CU_MEMHOSTALLOC_PORTABLE
                    code = cu.cuMemHostAlloc(address(bounce), BOUNCE_SIZE, flags)
                    outcome = status("cuMemHostAlloc", code)
                leave(mode)
        if outcome.code:
            raise backend.error(outcome.call.decode(), outcome.code)
        self.bounce = cast(p_char, bounce)

    def __dealloc__(self) -> None:
        if self.stream == NULL:
            return
        mode: cython.int = 0
        # Drop unlaunched tasks: the cycle collector may have cleared `kernel`.
        self.table.listed = self.table.launched
        with cython.nogil:
            self.finish()
            if calls.enter_to_release(self.context, address(mode)):
                self.free_host(self.bounce)
                self.free_host(cast(p_char, self.table.tasks))
                cu.cuStreamDestroy_v2(self.stream)
                leave(mode)

    def free_host(self, base: p_char) -> cython.void:
        if base == NULL:
            return
        if streams.default_stream_is_idle():
            cu.cuMemFreeHost(base)
        else:
            releasing.later(Release(releases.free_host, self.context), base, 0)

    def transfer(
        self,
        target: uint64_t,
        source: uint64_t,
        nbytes: uint64_t,
        to_device: bint,
        from_device: bint,
    ) -> None:
        """Does one copy and waits for it, on behalf of `CudaBackend.copy`."""
        to, origin = cast(p_char, target), cast(p_char, source)
        direction: cython.int = (WITHIN if from_device else UPLOAD) if to_device else DOWNLOAD
        with cython.nogil:
            outcome = self.copy_and_wait(to, origin, nbytes, direction)
            if outcome.meaning == NEEDS_BOUNCE:
                outcome = self.copy_by_bounce(to, origin, nbytes, direction)
        if outcome.code:
            raise self.backend.error(outcome.call.decode(), outcome.code)

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        """Gives the first few copies to the driver, and later ones to the copy kernel.

        The kernel is used only for memory that it can reach: the device's, and the bounce buffer.
        """
        left = rows[0]
        if not left.run or not left.count:
            return status(NULL, 0)
        simplify(address(left))
        host = rows.source if direction == UPLOAD else rows.target
        reachable: bint = direction == WITHIN or self.bounce <= host < self.bounce + BOUNCE_SIZE
        one_call: bint = left.count == 1 or has_pitches(address(left), self.max_pitch)
        by_driver: bint = one_call and (not self.started or left.run * left.count >= MIN_LARGE)
        if reachable and not by_driver and self.table.tasks != NULL and self.kernel.is_ready():
            return self.copy_by_kernel(address(left))
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if outcome.code:
            return outcome
        self.queued = True
        outcome = self.copy_by_driver(address(left), direction, reachable)
        leave(mode)
        if outcome.code == calls.CUDA_ERROR_INVALID_VALUE and not reachable:
            # That is how the driver refuses host memory of which only a part is pinned.
            outcome.meaning = NEEDS_BOUNCE
        return outcome if outcome.code else self.copy_by_kernel(address(left))

    def flush(self) -> Outcome:
        if self.table.launched == self.table.listed:
            return status(NULL, 0)
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if outcome.code:
            self.table.listed = self.table.launched
        else:
            self.queued = True
            outcome = self.kernel.launch(address(self.table), self.stream)
            leave(mode)
        return outcome

    def finish(self) -> Outcome:
        mode: cython.int = 0
        outcome = launched = status(NULL, 0)
        is_due: bint = self.table.launched != self.table.listed
        if (self.queued or is_due) and calls.generation == fork.generation:
            outcome = enter(self.context, address(mode))
            if outcome.code:
                cu.cuStreamSynchronize(self.stream)  # this needs no current context
            else:
                if is_due:
                    launched = self.kernel.launch(address(self.table), self.stream)
                outcome = status("cuStreamSynchronize", cu.cuStreamSynchronize(self.stream))
                if outcome.code:
                    # No copy may outlive this call: the caller releases the buffers.
                    cu.cuCtxSynchronize()
                leave(mode)
        self.table.listed = self.table.launched = self.started = 0
        self.queued = self.has_mapped = False
        return outcome if outcome.code else launched

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if outcome.code:
            return outcome
        chunk: uint64_t = 0
        code = cu.cuMemRetainAllocationHandle(address(chunk), cast(p_void, base))
        outcome = status("cuMemRetainAllocationHandle", code)
        if not code:
            code = cu.cuMemExportToShareableHandle(
                fd, chunk, calls.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0
            )
            outcome = status("cuMemExportToShareableHandle", code)
            if not code:
                fcntl(fd[0], F_SETFD, FD_CLOEXEC)
            cu.cuMemRelease(chunk)
        leave(mode)
        return outcome

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        return generation != 0 and buffer_id_at(base) == generation

    def open(
        self,
        handle: p_char,
        handle_size: uint32_t,
        fd: cython.int,
        length: uint64_t,
        base: pointer[p_char],
    ) -> Outcome:
        if handle_size and handle_size != calls.CU_IPC_HANDLE_SIZE:
            return status("cuIpcOpenMemHandle_v2", calls.CUDA_ERROR_INVALID_VALUE)
        releasing.settle()  # a stale mapping holds on to its memory, and may block this one
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if outcome.code:
            return outcome
        mapped: uint64_t = 0
        if handle_size:
            outcome = self.open_handle(handle, length, address(mapped))
        else:
            outcome = self.open_descriptor(fd, length, address(mapped))
        leave(mode)
        if not outcome.code:
            base[0] = cast(p_char, mapped)
        return outcome

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        if by_descriptor:
            self.unmap_chunk(base, length)
            self.unreserve(base, length)
        elif calls.generation == fork.generation:
            releasing.later(Release(releases.close_handle, self.context), base, length)

    def reserve(self, length: uint64_t, base: pointer[p_char]) -> Outcome:
        mode: cython.int = 0
        reserved: uint64_t = 0
        outcome = enter(self.context, address(mode))
        if not outcome.code:
            code = cu.cuMemAddressReserve(address(reserved), length, 0, 0, 0)
            outcome = status("cuMemAddressReserve", code)
            leave(mode)
        if not outcome.code:
            base[0] = cast(p_char, reserved)
        return outcome

    def unreserve(self, base: p_char, length: uint64_t) -> cython.void:
        if calls.generation == fork.generation:
            releasing.later(Release(releases.free_addresses, self.context), base, length)

    def map_chunk(self, fd: cython.int, base: p_char, length: uint64_t) -> Outcome:
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if not outcome.code:
            outcome = self.import_chunk(fd, cast(uint64_t, base), length)
            leave(mode)
        return outcome

    def unmap_chunk(self, base: p_char, length: uint64_t) -> cython.void:
        if calls.generation == fork.generation:
            releasing.later(Release(releases.unmap_chunk, self.context), base, length)

    def pin(self, base: p_char, length: uint64_t, undo: pointer[Release]) -> Outcome:
        undo[0] = Release(releases.unpin_and_unmap, self.context)
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if not outcome.code:
            code = cu.cuMemHostRegister_v2(base, length, calls.CU_MEMHOSTREGISTER_PORTABLE)
            outcome = status("cuMemHostRegister_v2", code)
            leave(mode)
        return outcome

    def prepare_stores(self) -> cython.int:
        if not self.tried_gdrcopy:
            self.tried_gdrcopy = True
            with suppress(UnavailableError):
                self.mappings = Mappings()
        return 0

    def store(self, target: p_char, source: p_char, size: uint64_t) -> bint:
        """Writes a few bytes to the device through GDRCopy. Returns False if it cannot.

        Mapping a page costs as much as many copies, so a message maps at most one.
        """
        addr = cast(uint64_t, target)
        start: uint64_t = addr - addr % PAGE
        if self.mappings is None or size > MAX_WRITTEN or addr + size > start + PAGE:
            return False
        buffer_id = buffer_id_at(addr)
        if not buffer_id:
            return False
        page = self.mappings.find(start, buffer_id)
        mode: cython.int = 0
        if page == NULL and not self.has_mapped and not enter(self.context, address(mode)).code:
            # A pin must not span two allocations.
            is_suitable: bint = buffer_id_at(start) == buffer_id == buffer_id_at(start + PAGE - 1)
            page, self.has_mapped = self.mappings.add(start, buffer_id, is_suitable), True
            leave(mode)
        return page != NULL and self.mappings.write(page, addr, source, size)

    def copy_by_kernel(self, rows: pointer[Rows]) -> Outcome:
        outcome = status(NULL, 0)
        done: uint64_t = 0
        while not outcome.code and not list_tasks(address(self.table), rows, address(done)):
            outcome = self.finish() if self.table.listed == MAX_TASKS else self.flush()
        return outcome

    def copy_by_driver(self, rows: pointer[Rows], direction: cython.int, may_stop: bint) -> Outcome:
        """Starts driver copies, and advances `rows` past them.

        With `may_stop`, it stops once the copy kernel is ready to take the rest.
        """
        outcome = status(NULL, 0)
        pitched: bint = rows.count > 1 and has_pitches(rows, self.max_pitch)
        while rows.count and not outcome.code:
            self.started += 1
            if may_stop and self.started % FEW == 0 and self.kernel.prepare(address(self.table)):
                break
            if pitched:
                outcome, pitched = self.copy_pitched(rows, direction), False
                if outcome.code != calls.CUDA_ERROR_INVALID_VALUE:
                    rows.count = 0
                    break
                # The driver may still refuse these pitches, or rows in several allocations.
            outcome = self.copy_run(rows.target, rows.source, rows.run, direction)
            rows.target += rows.target_step
            rows.source += rows.source_step
            rows.count -= 1
        return outcome

    def copy_pitched(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        plan = declare(calls.CUDA_MEMCPY2D)
        memset(address(plan), 0, sizeof(plan))
        if direction == UPLOAD:
            plan.srcMemoryType, plan.srcHost = calls.CU_MEMORYTYPE_HOST, rows.source
        else:
            plan.srcMemoryType = calls.CU_MEMORYTYPE_DEVICE
            plan.srcDevice = cast(uint64_t, rows.source)
        if direction == DOWNLOAD:
            plan.dstMemoryType, plan.dstHost = calls.CU_MEMORYTYPE_HOST, rows.target
        else:
            plan.dstMemoryType = calls.CU_MEMORYTYPE_DEVICE
            plan.dstDevice = cast(uint64_t, rows.target)
        plan.srcPitch, plan.dstPitch = rows.source_step, rows.target_step
        plan.WidthInBytes, plan.Height = rows.run, rows.count
        return status("cuMemcpy2DAsync_v2", cu.cuMemcpy2DAsync_v2(address(plan), self.stream))

    def copy_run(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        part = size
        while True:
            outcome = self.start(target, source, part, direction)
            if not outcome.code and part < size:
                target, source, size = target + part, source + part, size - part
                part = size
            elif outcome.code == calls.CUDA_ERROR_INVALID_VALUE and part == size:
                # One call cannot cross from an allocation into its neighbour.
                code: cython.int = 0
                if direction != DOWNLOAD:
                    code = cut_to_allocation(target, address(part))
                if direction != UPLOAD and not code:
                    code = cut_to_allocation(source, address(part))
                if code:
                    return status("cuMemGetAddressRange_v2", code)
                if part == size:
                    return outcome
            else:
                return outcome

    def start(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        to, origin = cast(uint64_t, target), cast(uint64_t, source)
        if direction == UPLOAD:
            code = cu.cuMemcpyHtoDAsync_v2(to, source, size, self.stream)
            return status("cuMemcpyHtoDAsync_v2", code)
        if direction == DOWNLOAD:
            code = cu.cuMemcpyDtoHAsync_v2(target, origin, size, self.stream)
            return status("cuMemcpyDtoHAsync_v2", code)
        code = cu.cuMemcpyDtoDAsync_v2(to, origin, size, self.stream)
        return status("cuMemcpyDtoDAsync_v2", code)

    def copy_and_wait(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        rows = Rows(target, 0, source, 0, size, 1)
        started = self.copy(address(rows), direction)
        finished = self.finish()
        return finished if finished.code else started

    def copy_by_bounce(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        outcome = status(NULL, 0)
        while size and not outcome.code:
            part: uint64_t = min(size, cast(uint64_t, BOUNCE_SIZE))
            if direction == UPLOAD:
                memcpy(self.bounce, source, part)
                outcome = self.copy_and_wait(target, self.bounce, part, direction)
            else:
                outcome = self.copy_and_wait(self.bounce, source, part, direction)
                if not outcome.code:
                    memcpy(target, self.bounce, part)
            target, source, size = target + part, source + part, size - part
        return outcome

    def open_handle(self, handle: p_char, length: uint64_t, base: pointer[uint64_t]) -> Outcome:
        opaque = declare(calls.CUipcMemHandle)
        memcpy(address(opaque), handle, sizeof(opaque))
        code = cu.cuIpcOpenMemHandle_v2(base, opaque, calls.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        outcome = status("cuIpcOpenMemHandle_v2", code)
        if code == calls.CUDA_ERROR_ALREADY_MAPPED:
            outcome.meaning = IS_MAPPED
        if code:
            return outcome
        low: uint64_t = 0
        size: cython.size_t = 0
        code = cu.cuMemGetAddressRange_v2(address(low), address(size), base[0])
        if not code and length > low + size - base[0]:
            code = calls.CUDA_ERROR_INVALID_VALUE
        if code:
            cu.cuIpcCloseMemHandle(base[0])
        return status("cuMemGetAddressRange_v2", code)

    def open_descriptor(self, fd: cython.int, length: uint64_t, base: pointer[uint64_t]) -> Outcome:
        outcome = status("cuMemAddressReserve", cu.cuMemAddressReserve(base, length, 0, 0, 0))
        if not outcome.code:
            outcome = self.import_chunk(fd, base[0], length)
            if outcome.code:
                cu.cuMemAddressFree(base[0], length)
        return outcome

    def import_chunk(self, fd: cython.int, base: uint64_t, length: uint64_t) -> Outcome:
        chunk: uint64_t = 0
        code = cu.cuMemImportFromShareableHandle(
            address(chunk),
            cast(p_void, cast(intptr_t, fd)),
            calls.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        )
        if code:
            return status("cuMemImportFromShareableHandle", code)
        # This refuses a length that passes the end of the chunk.
        outcome = status("cuMemMap", cu.cuMemMap(base, length, 0, chunk, 0))
        if not outcome.code:
            access = declare(calls.CUmemAccessDesc)
            access.location.type = calls.CU_MEM_LOCATION_TYPE_DEVICE
            access.location.id = self.number
            access.flags = calls.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            outcome = status("cuMemSetAccess", cu.cuMemSetAccess(base, length, address(access), 1))
            if outcome.code:
                cu.cuMemUnmap(base, length)
        cu.cuMemRelease(chunk)  # the mapping keeps the memory
        return outcome


@cython.cclass
class CudaLocator(Locator):
    def generation_at(self, addr: uint64_t) -> uint64_t:
        return buffer_id_at(addr)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def cut_to_allocation(where: p_char, size: pointer[uint64_t]) -> cython.int:
    base: uint64_t = 0
    length: cython.size_t = 0
    at = cast(uint64_t, where)
    code = cu.cuMemGetAddressRange_v2(address(base), address(length), at)
    if not code:
        size[0] = min(size[0], base + length - at)
    return 0 if code == calls.CUDA_ERROR_NOT_FOUND else code


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def buffer_id_at(addr: uint64_t) -> uint64_t:
    """Returns the driver's id for the allocation at the address, or 0, as in a forked child."""
    attribute: cython.int = calls.CU_POINTER_ATTRIBUTE_BUFFER_ID
    buffer_id: uint64_t = 0
    slot: p_void = address(buffer_id)
    if calls.generation != fork.generation:
        return 0
    code = cu.cuPointerGetAttributes(1, address(attribute), address(slot), addr)
    return 0 if code else buffer_id
