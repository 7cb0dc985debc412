"""The back end for one GPU."""

import ctypes
import errno
import mmap
import os
from collections import OrderedDict, deque
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import TypeVar, cast

from pinwire._devices.backend import Allocation, Backend, Capabilities, Pin
from pinwire._devices.cuda import driver as cu
from pinwire._devices.cuda import streams
from pinwire._devices.cuda.context import Context
from pinwire._devices.cuda.engine import CudaEngine
from pinwire._devices.cuda.heap import Heap
from pinwire._devices.cuda.kernel import Kernel
from pinwire._devices.cuda.pins import Pins, Registration
from pinwire._devices.engine import Event
from pinwire._devices.names import DEFAULT_STREAMS, Device
from pinwire.errors import UnavailableError

T = TypeVar("T")
_MAX_HANDLES = 1 << 16
_UNSUITABLE = (cu.CUDA_ERROR_INVALID_VALUE, cu.CUDA_ERROR_NOT_SUPPORTED)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.write.argtypes = (c_int, c_void_p, c_size_t)


def device_of(driver: cu.Driver, address: int) -> int | None:
    """Returns the number of the address's device. Managed and stream-ordered memory count too."""
    kind, number = driver.describe(
        address, cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    )
    return number if kind == cu.CU_MEMORYTYPE_DEVICE else None


class CudaBackend(Backend):
    def __init__(self, driver: cu.Driver, number: int, pins: Pins) -> None:
        self.device = Device("cuda", number)
        self._driver, self._pins = driver, pins
        handle = driver.fetch(c_int, "cuDeviceGet", number)

        def ask(attribute: int) -> int:
            value = c_int()
            code = driver.attempt("cuDeviceGetAttribute", byref(value), attribute, handle)
            if code and code != cu.CUDA_ERROR_INVALID_VALUE:  # the driver predates the attribute
                raise self.error("cuDeviceGetAttribute", code)
            return -1 if code else value.value

        if ask(cu.CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 1:
            raise self._lacks("unified addressing, which pinwire needs")
        self._max_pitch = max(ask(cu.CU_DEVICE_ATTRIBUTE_MAX_PITCH), 0)
        self._pins_read_only = ask(cu.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) == 1
        own, both = frozenset({"cuda"}), frozenset({"cuda", "cpu"})
        self._capabilities = Capabilities(
            registers=both if ask(cu.CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) else own,
            allocates=own,
            accesses=both,
            detects=own,
            ipc=ask(cu.CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED) != 0,
            dmabuf=ask(cu.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 1
            and "cuMemGetHandleForAddressRange" in driver.functions,
            max_allocation=driver.fetch(c_size_t, "cuDeviceTotalMem_v2", handle),
            max_registration=None,
            registration_cost=3e-10,
        )
        self._context = Context(driver, self.device, handle)
        self._heap = Heap(self._context, lambda: self.wait_for_stream(None, None))
        self._kernel = Kernel()
        self._idle_engine: deque[CudaEngine] = deque(maxlen=1)
        self._handles: OrderedDict[Allocation, bytes | None] = OrderedDict()

    def capabilities(self) -> Capabilities:
        return self._capabilities

    def check(self) -> None:
        self._driver.check()

    def error(self, call: str, code: int) -> Exception:
        return self._driver.error(call, code, self.device)

    def allocate(self, nbytes: int) -> tuple[int, object]:
        self.check()
        if nbytes >= 1 << 63:  # ctypes would drop the high bits
            raise MemoryError(f"cannot allocate {nbytes} bytes on {self.device}")
        return self._heap.allocate(nbytes)

    @property
    def may_keep_idle_pins(self) -> bool:
        # The driver looks up the host address of every copy among its pins, even for the
        # application's own copies, so a stale pin would misdirect them.
        return False

    def find(self, address: int) -> Allocation | None:
        kind, number, buffer_id, start, reserved, context = self._driver.describe(
            address,
            cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            cu.CU_POINTER_ATTRIBUTE_BUFFER_ID,
            cu.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            cu.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            cu.CU_POINTER_ATTRIBUTE_CONTEXT,
        )
        if kind != cu.CU_MEMORYTYPE_DEVICE or number != self.device.number:
            return None
        # Unlike the pointer's attributes, this gives a chunk and not its whole reservation.
        base, length = c_uint64(), c_size_t()
        code = self._context.attempt("cuMemGetAddressRange_v2", byref(base), byref(length), address)
        if code in (cu.CUDA_ERROR_NOT_FOUND, cu.CUDA_ERROR_INVALID_VALUE):
            return None
        if code:
            raise self.error("cuMemGetAddressRange_v2", code)
        if context := 0 if context == self._context.address else context:
            self._kernel.forbid()
        is_chunk = reserved > length.value
        segment = (start, reserved) if is_chunk else (0, 0)
        return Allocation(base.value, length.value, buffer_id, is_chunk, context, segment)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        to_device, from_device = self._is_ours(target, nbytes), self._is_ours(source, nbytes)
        if not (to_device or from_device):
            raise ValueError(f"neither {target:#x} nor {source:#x} is memory on {self.device}")
        try:
            engine = self._idle_engine.pop()
        except IndexError:
            engine = self.new_engine()
        try:
            engine.transfer(target, source, nbytes, to_device, from_device)
        finally:
            self._idle_engine.append(engine)

    def new_engine(self) -> CudaEngine:
        self.check()
        return CudaEngine(self, self._kernel, self._context.address, self._max_pitch)

    def pin(self, address: int, length: int) -> Pin:
        self.check()
        return self._pins.pin(self._context, address, address + length, self._pins_read_only)

    def unpin(self, pin: Pin) -> None:
        if not self._driver.inherited:
            self._pins.unpin(cast(list[Registration], pin.token))

    def record_event(self, stream: int | None, context: int = 0) -> Event | None:
        context = context or self._context.address
        if stream is None:
            return streams.record(self, context, 0)
        if 0 <= stream < 1 << 64:
            return streams.record(self, context, stream or DEFAULT_STREAMS["cuda"])
        if stream != -1:
            raise ValueError(f"a CUDA stream is -1, 1, 2 or a handle; got {stream}")
        return None

    def new_stream(self) -> int:
        return self._context.fetch(c_void_p, "cuStreamCreate", cu.CU_STREAM_NON_BLOCKING)

    def order_streams(self, first: int, second: int) -> None:
        streams.order(self._context.address, first or DEFAULT_STREAMS["cuda"], second)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        return self._context.run(function, *arguments)

    def free_memory(self) -> int:
        return self._context.fetch(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    def export_ipc(self, allocation: Allocation) -> bytes | None:
        self.check()
        try:
            return self._handles[allocation]
        except KeyError:
            pass
        handle = self._handles[allocation] = self._export(allocation)
        if len(self._handles) > _MAX_HANDLES:
            self._handles.popitem(last=False)
        return handle

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        if not self._capabilities.dmabuf:
            raise self._lacks("dma-buf export")
        if not self._is_ours(address, length):
            raise ValueError(f"{address:#x} is not memory on {self.device}")
        offset = address % mmap.PAGESIZE
        size = offset + length + -(offset + length) % mmap.PAGESIZE
        fd, name = c_int(-1), "cuMemGetHandleForAddressRange"
        kind = cu.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        code = self._context.attempt(name, byref(fd), address - offset, size, kind, 0)
        if code in _UNSUITABLE:
            raise UnavailableError(f"that memory has no dma-buf: {self.error(name, code)}")
        if code:
            raise self.error(name, code)
        os.set_inheritable(fd.value, False)
        return fd.value, offset

    def _export(self, allocation: Allocation) -> bytes | None:
        buffer_id, classic, handle_types = self._driver.describe(
            allocation.base,
            cu.CU_POINTER_ATTRIBUTE_BUFFER_ID,
            cu.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            cu.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        )
        if buffer_id != allocation.generation:
            raise ValueError(f"the memory at {allocation.base:#x} on {self.device} has been freed")
        if not buffer_id:  # without an id, a peer's stale mapping could not be detected
            return None
        if classic:
            handle = cu.IpcHandle()
            code = self._context.attempt("cuIpcGetMemHandle", byref(handle), allocation.base)
            if code and code not in _UNSUITABLE:
                raise self.error("cuIpcGetMemHandle", code)
            return None if code else bytes(handle)
        if not handle_types & cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR:
            return None
        # Memory from an exportable pool has that type too, but no handle of its own.
        chunk, name = c_uint64(), "cuMemRetainAllocationHandle"
        if code := self._context.attempt(name, byref(chunk), allocation.base):
            if code in _UNSUITABLE:
                return None
            raise self.error(name, code)
        self._context.release("cuMemRelease", chunk.value)
        return b""

    def _is_ours(self, address: int, nbytes: int) -> bool:
        """Returns True for a range on this device and False for the host. Anything else raises."""
        reached = address
        while reached < address + nbytes and (found := self.find(reached)):
            reached = found.base + found.length
        if reached >= address + nbytes:
            return True
        if reached > address:
            raise ValueError(
                f"{nbytes} bytes at {address:#x} pass the end of their allocation on {self.device}"
            )
        if (number := device_of(self._driver, address)) not in (None, self.device.number):
            raise ValueError(f"{address:#x} is memory on cuda:{number}, not on {self.device}")
        if not _readable(address, address + nbytes - 1):
            raise ValueError(
                f"{address:#x} is neither host memory nor on {self.device}; it may have been freed"
            )
        return False


def _readable(*addresses: int) -> bool:
    """Returns whether the addresses are readable host memory, by asking the kernel.

    The driver would take a freed device pointer for host memory, and crash on it.
    """
    reader, writer = os.pipe()
    try:
        return not any(
            _libc.write(writer, address, 1) < 0 and ctypes.get_errno() == errno.EFAULT
            for address in addresses
        )
    finally:
        os.close(reader)
        os.close(writer)
