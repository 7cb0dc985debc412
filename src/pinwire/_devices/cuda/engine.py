"""Copies on a stream of our own, and mappings of other processes' memory, without the GIL."""

import cython
from cython import NULL, address, bint, cast, declare, p_char, p_int, p_void, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, intptr_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.pinwire._devices.cuda import calls
from cython.cimports.pinwire._devices.engine import (
    BOUNCE_SIZE,
    DOWNLOAD,
    IS_MAPPED,
    NEEDS_BOUNCE,
    NO_DEVICE_MEMORY,
    UPLOAD,
    WITHIN,
    Engine,
    Outcome,
    Rows,
    outcome_of,
)
from cython.cimports.pinwire._linux import fork
from cython.cimports.posix.fcntl import F_SETFD, FD_CLOEXEC, fcntl

CALLS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxSynchronize",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuStreamDestroy_v2",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpy2DAsync_v2",
    "cuMemGetAddressRange_v2",
    "cuPointerGetAttributes",
    "cuIpcOpenMemHandle_v2",
    "cuIpcCloseMemHandle",
    "cuMemRetainAllocationHandle",
    "cuMemRelease",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
)


def status(call: cython.p_const_char, code: cython.int) -> Outcome:
    outcome = outcome_of(call, code)
    if code == calls.CUDA_ERROR_OUT_OF_MEMORY:
        outcome.meaning = NO_DEVICE_MEMORY
    return outcome


@cython.cclass
class CudaEngine(Engine):
    def __init__(self, backend: object, addresses: dict, context: int, max_pitch: int) -> None:
        slots = cast(pointer[p_void], address(self.cu))
        for index, name in enumerate(CALLS):
            slots[cast(cython.int, index)] = cast(p_void, cast(intptr_t, addresses[name]))
        self.backend, self.number, self.max_pitch = backend, backend.device.number, max_pitch
        self.context = cast(p_void, cast(intptr_t, context))
        self.generation = fork.generation
        stream: p_void = NULL
        bounce: p_void = NULL
        with cython.nogil:
            outcome = self.enter()
            if not outcome.code:
                code = self.cu.cuStreamCreate(address(stream), calls.CU_STREAM_NON_BLOCKING)
                outcome = status("cuStreamCreate", code)
                if not code:
                    self.stream = stream
                    code = self.cu.cuMemHostAlloc(
                        address(bounce), BOUNCE_SIZE, calls.CU_MEMHOSTALLOC_PORTABLE
                    )
                    outcome = status("cuMemHostAlloc", code)
                self.leave()
        if outcome.code:
            raise backend.error(outcome.call.decode(), outcome.code)
        self.bounce = cast(p_char, bounce)

    def __dealloc__(self) -> None:
        if self.stream == NULL:
            return
        with cython.nogil:  # freeing may wait for the whole device
            self.finish()
            if not self.enter().code:
                if self.bounce != NULL:
                    self.cu.cuMemFreeHost(self.bounce)
                self.cu.cuStreamDestroy_v2(self.stream)
                self.leave()

    def transfer(
        self,
        target: uint64_t,
        source: uint64_t,
        nbytes: uint64_t,
        to_device: bint,
        from_device: bint,
    ) -> None:
        """One whole copy, for the back end."""
        to, origin = cast(p_char, target), cast(p_char, source)
        direction: cython.int = (WITHIN if from_device else UPLOAD) if to_device else DOWNLOAD
        with cython.nogil:
            outcome = self.copy_and_wait(to, origin, nbytes, direction)
            if outcome.meaning == NEEDS_BOUNCE:
                outcome = self.copy_by_bounce(to, origin, nbytes, direction)
        if outcome.code:
            raise self.backend.error(outcome.call.decode(), outcome.code)

    def copy(self, rows: pointer[Rows], direction: cython.int) -> Outcome:
        outcome = self.enter()
        if not outcome.code:
            self.queued = True
            outcome = self.copy_rows(rows[0], direction)
            self.leave()
        if outcome.code == calls.CUDA_ERROR_INVALID_VALUE and direction != WITHIN:
            # That is how the driver refuses host memory of which only a part is pinned.
            host = rows.source if direction == UPLOAD else rows.target
            if not self.bounce <= host < self.bounce + BOUNCE_SIZE:
                outcome.meaning = NEEDS_BOUNCE
        return outcome

    def finish(self) -> Outcome:
        if not self.queued or self.generation != fork.generation:
            return status(NULL, 0)
        self.queued = False
        outcome = self.enter()
        if outcome.code:
            self.cu.cuStreamSynchronize(self.stream)  # a stream knows its context
            return outcome
        outcome = status("cuStreamSynchronize", self.cu.cuStreamSynchronize(self.stream))
        if outcome.code:
            self.cu.cuCtxSynchronize()  # the caller is about to give the buffers back
        self.leave()
        return outcome

    def export_descriptor(self, base: uint64_t, length: uint64_t, fd: p_int) -> Outcome:
        outcome = self.enter()
        if outcome.code:
            return outcome
        chunk: uint64_t = 0
        code = self.cu.cuMemRetainAllocationHandle(address(chunk), cast(p_void, base))
        outcome = status("cuMemRetainAllocationHandle", code)
        if not code:
            code = self.cu.cuMemExportToShareableHandle(
                fd, chunk, calls.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0
            )
            outcome = status("cuMemExportToShareableHandle", code)
            if not code:
                fcntl(fd[0], F_SETFD, FD_CLOEXEC)
            self.cu.cuMemRelease(chunk)
        self.leave()
        return outcome

    def is_current(self, base: uint64_t, generation: uint64_t) -> bint:
        if self.generation != fork.generation:
            return False
        attribute: cython.int = calls.CU_POINTER_ATTRIBUTE_BUFFER_ID
        buffer_id: uint64_t = 0
        slot: p_void = address(buffer_id)
        code = self.cu.cuPointerGetAttributes(1, address(attribute), address(slot), base)
        return not code and buffer_id != 0 and buffer_id == generation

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
        outcome = self.enter()
        if outcome.code:
            return outcome
        mapped: uint64_t = 0
        if handle_size:
            outcome = self.open_handle(handle, length, address(mapped))
        else:
            outcome = self.open_descriptor(fd, length, address(mapped))
        self.leave()
        if not outcome.code:
            base[0] = cast(p_char, mapped)
        return outcome

    def close(self, base: p_char, length: uint64_t, by_descriptor: bint) -> cython.void:
        if self.enter().code:
            return
        if by_descriptor:
            self.cu.cuMemUnmap(cast(uint64_t, base), length)
            self.cu.cuMemAddressFree(cast(uint64_t, base), length)
        else:
            self.cu.cuIpcCloseMemHandle(cast(uint64_t, base))
        self.leave()

    def enter(self) -> Outcome:
        if self.generation != fork.generation:
            return status("cuCtxPushCurrent_v2", calls.CUDA_ERROR_NOT_INITIALIZED)
        return status("cuCtxPushCurrent_v2", self.cu.cuCtxPushCurrent_v2(self.context))

    def leave(self) -> cython.void:
        popped: p_void = NULL
        # Left current, our context would take the application's next calls.
        if self.cu.cuCtxPopCurrent_v2(address(popped)):
            self.cu.cuCtxPopCurrent_v2(address(popped))

    def copy_rows(self, rows: Rows, direction: cython.int) -> Outcome:
        outcome = status(NULL, 0)
        if not rows.run or not rows.count:
            return outcome
        run, last = cast(int64_t, rows.run), cast(int64_t, rows.count - 1)
        if rows.target_step < 0 and rows.source_step < 0:
            rows.target += last * rows.target_step
            rows.source += last * rows.source_step
            rows.target_step, rows.source_step = -rows.target_step, -rows.source_step
        if not last or (rows.target_step == run and rows.source_step == run):
            return self.copy_run(rows.target, rows.source, rows.run * rows.count, direction)
        if run <= rows.target_step <= self.max_pitch and run <= rows.source_step <= self.max_pitch:
            # The driver may still refuse these pitches, or rows that lie in several allocations.
            outcome = self.copy_pitched(address(rows), direction)
            if outcome.code != calls.CUDA_ERROR_INVALID_VALUE:
                return outcome
        row: int64_t
        for row in range(last + 1):
            target = rows.target + row * rows.target_step
            source = rows.source + row * rows.source_step
            outcome = self.copy_run(target, source, rows.run, direction)
            if outcome.code:
                break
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
        return status("cuMemcpy2DAsync_v2", self.cu.cuMemcpy2DAsync_v2(address(plan), self.stream))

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
                if direction != DOWNLOAD:
                    part = self.within_allocation(target, part)
                if direction != UPLOAD:
                    part = self.within_allocation(source, part)
                if part == size:
                    return outcome
            else:
                return outcome

    def start(
        self, target: p_char, source: p_char, size: uint64_t, direction: cython.int
    ) -> Outcome:
        to, origin = cast(uint64_t, target), cast(uint64_t, source)
        if direction == UPLOAD:
            code = self.cu.cuMemcpyHtoDAsync_v2(to, source, size, self.stream)
            return status("cuMemcpyHtoDAsync_v2", code)
        if direction == DOWNLOAD:
            code = self.cu.cuMemcpyDtoHAsync_v2(target, origin, size, self.stream)
            return status("cuMemcpyDtoHAsync_v2", code)
        code = self.cu.cuMemcpyDtoDAsync_v2(to, origin, size, self.stream)
        return status("cuMemcpyDtoDAsync_v2", code)

    def within_allocation(self, where: p_char, size: uint64_t) -> uint64_t:
        base: uint64_t = 0
        length: cython.size_t = 0
        at = cast(uint64_t, where)
        if self.cu.cuMemGetAddressRange_v2(address(base), address(length), at):
            return size
        return min(size, base + length - at)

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
        code = self.cu.cuIpcOpenMemHandle_v2(base, opaque, calls.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        outcome = status("cuIpcOpenMemHandle_v2", code)
        if code == calls.CUDA_ERROR_ALREADY_MAPPED:
            outcome.meaning = IS_MAPPED
        if code:
            return outcome
        low: uint64_t = 0
        size: cython.size_t = 0
        code = self.cu.cuMemGetAddressRange_v2(address(low), address(size), base[0])
        if not code and length > low + size - base[0]:
            code = calls.CUDA_ERROR_INVALID_VALUE
        if code:
            self.cu.cuIpcCloseMemHandle(base[0])
        return status("cuMemGetAddressRange_v2", code)

    def open_descriptor(self, fd: cython.int, length: uint64_t, base: pointer[uint64_t]) -> Outcome:
        chunk: uint64_t = 0
        code = self.cu.cuMemImportFromShareableHandle(
            address(chunk),
            cast(p_void, cast(intptr_t, fd)),
            calls.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        )
        if code:
            return status("cuMemImportFromShareableHandle", code)
        outcome = status("cuMemAddressReserve", self.cu.cuMemAddressReserve(base, length, 0, 0, 0))
        if not outcome.code:
            # This refuses a length that passes the end of the chunk.
            outcome = status("cuMemMap", self.cu.cuMemMap(base[0], length, 0, chunk, 0))
            if not outcome.code:
                access = declare(calls.CUmemAccessDesc)
                access.location.type = calls.CU_MEM_LOCATION_TYPE_DEVICE
                access.location.id = self.number
                access.flags = calls.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                code = self.cu.cuMemSetAccess(base[0], length, address(access), 1)
                outcome = status("cuMemSetAccess", code)
                if code:
                    self.cu.cuMemUnmap(base[0], length)
            if outcome.code:
                self.cu.cuMemAddressFree(base[0], length)
        self.cu.cuMemRelease(chunk)  # the mapping keeps the memory
        return outcome
