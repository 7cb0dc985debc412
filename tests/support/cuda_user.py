"""A user's program, on NVIDIA's own bindings. It runs on the double and on real hardware."""

import ctypes
import functools
import os
from contextlib import contextmanager

from cuda.bindings import driver as cu

from support.doubles import stalled

# Runs until a word of host memory is set, or for 20 s, so that a failed test frees the GPU.
SPIN = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 flag)
{
    .reg .pred waits;
    .reg .b32 word;
    .reg .b64 place, end, now;
    ld.param.u64 place, [flag];
    mov.u64 end, %globaltimer;
    add.u64 end, end, 20000000000;
AGAIN:
    ld.volatile.u32 word, [place];
    mov.u64 now, %globaltimer;
    setp.eq.u32 waits, word, 0;
    setp.lt.and.u64 waits, now, end, waits;
    @waits bra AGAIN;
    ret;
}
\0"""


def ok(result):
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if len(values) == 1 else tuple(values)


def in_context(method):
    """Leaves the thread's context as it was, so that pinwire cannot lean on ours."""

    @functools.wraps(method)
    def run(self, *args, **keywords):
        ok(cu.cuCtxPushCurrent(self.context))
        try:
            return method(self, *args, **keywords)
        finally:
            ok(cu.cuCtxPopCurrent())

    return run


class User:
    def __init__(self, number=0, primary=True):
        ok(cu.cuInit(0))
        self.number, device = number, ok(cu.cuDeviceGet(number))
        if primary:
            self.context = ok(cu.cuDevicePrimaryCtxRetain(device))
        else:
            ok(cu.cuCtxCreate(None, 0, device))
            self.context = ok(cu.cuCtxPopCurrent())
        self._stream = self.new_stream()  # reads and writes wait for no other stream
        self._segments = {}

    @in_context
    def allocate(self, nbytes):
        return int(ok(cu.cuMemAlloc(nbytes)))

    @in_context
    def allocate_managed(self, nbytes):
        return int(ok(cu.cuMemAllocManaged(nbytes, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)))

    @in_context
    def allocate_pooled(self, nbytes):
        address = int(ok(cu.cuMemAllocAsync(nbytes, self._stream)))
        ok(cu.cuStreamSynchronize(self._stream))
        return address

    @in_context
    def free(self, address):
        ok(cu.cuMemFree(address))

    @in_context
    def write(self, address, data):
        data = bytes(data)
        ok(cu.cuMemcpyHtoDAsync(address, data, len(data), self._stream))
        ok(cu.cuStreamSynchronize(self._stream))

    def read(self, address, nbytes):
        return self.read_on(address, nbytes, self._stream)

    @in_context
    def read_on(self, address, nbytes, stream):
        data = ctypes.create_string_buffer(nbytes)
        ok(cu.cuMemcpyDtoHAsync(ctypes.addressof(data), address, nbytes, stream))
        ok(cu.cuStreamSynchronize(stream))
        return data.raw

    @in_context
    def new_stream(self):
        return int(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @in_context
    def fill_later(self, address, byte, nbytes, stream):
        ok(cu.cuMemsetD8Async(address, byte, nbytes, stream))

    @contextmanager
    def holding(self, stream):
        """Meanwhile, the work that is queued on the stream does not run."""
        if os.environ.get("TEST_DEVICES") != "hardware":
            with stalled():
                yield
            return
        release = self._spin(stream)
        try:
            yield
        finally:
            release()

    @contextmanager
    def capturing(self, stream):
        """Captures a graph in the global mode, and fails if anything spoiled that."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.call(cu.cuStreamBeginCapture, stream, mode)
        yield
        self.call(cu.cuStreamEndCapture, stream)

    @in_context
    def call(self, function, *arguments):
        return ok(function(*arguments))

    @in_context
    def pin(self, address, nbytes):
        ok(cu.cuMemHostRegister(address, nbytes, 0))

    @in_context
    def unpin(self, address):
        ok(cu.cuMemHostUnregister(address))

    @in_context
    def allocate_vmm(self, nbytes, chunk, shareable=True):
        """Whole chunks side by side, as in PyTorch's expandable segments."""
        nbytes += -nbytes % chunk
        address = int(ok(cu.cuMemAddressReserve(nbytes, 0, 0, 0)))
        self._segments[address] = nbytes, chunk, shareable
        self._back(address)
        return address

    @in_context
    def remap_vmm(self, address):
        """Puts new memory at the same addresses."""
        self._unback(address)
        self._back(address)

    @in_context
    def remap_chunk(self, address, chunk):
        ok(cu.cuMemUnmap(address, chunk))
        self._map_chunks(address, chunk, chunk, True)

    @in_context
    def free_vmm(self, address):
        self._unback(address)
        ok(cu.cuMemAddressFree(address, self._segments.pop(address)[0]))

    @in_context
    def ipc_handle(self, address):
        handle = ok(cu.cuIpcGetMemHandle(address))
        return ctypes.string_at(handle.getPtr(), 64)

    @in_context
    def ipc_open(self, handle):
        opaque = cu.CUipcMemHandle()
        ctypes.memmove(opaque.getPtr(), handle, 64)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return int(ok(cu.cuIpcOpenMemHandle(opaque, flags)))

    @in_context
    def ipc_close(self, address):
        ok(cu.cuIpcCloseMemHandle(address))

    @functools.cached_property
    @in_context
    def _spinner(self):
        self.fill_later(self.allocate(4), 0, 4, self._stream)  # a kernel's first use may wait
        return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(SPIN)), b"spin"))

    @in_context
    def _spin(self, stream):
        flag = ctypes.c_uint32.from_address(ok(cu.cuMemHostAlloc(4, 0)))
        flag.value = 0
        arguments = (ctypes.addressof(flag),), (ctypes.c_void_p,)
        ok(cu.cuLaunchKernel(self._spinner, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))
        return lambda: setattr(flag, "value", 1)

    def _back(self, address):
        self._map_chunks(address, *self._segments[address])

    def _map_chunks(self, address, nbytes, chunk, shareable):
        properties, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = cu.CUmemAllocationHandleType(int(shareable))
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = self.number
        for start in range(address, address + nbytes, chunk):
            handle = ok(cu.cuMemCreate(chunk, properties, 0))
            ok(cu.cuMemMap(start, chunk, 0, handle, 0))
            ok(cu.cuMemRelease(handle))
        ok(cu.cuMemSetAccess(address, nbytes, [access], 1))

    def _unback(self, address):
        nbytes, chunk, _ = self._segments[address]
        for start in range(address, address + nbytes, chunk):
            ok(cu.cuMemUnmap(start, chunk))
