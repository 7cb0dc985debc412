"""The back end for one AMD GPU."""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import TypeVar

from pinwire._devices import releasing
from pinwire._devices.backend import Allocation, Backend, Capabilities, Pin
from pinwire._devices.engine import Engine, Event
from pinwire._devices.names import HOST, Device
from pinwire._devices.rocm import allocation_ids, hsa, streams
from pinwire._devices.rocm.agents import Agents
from pinwire._devices.rocm.engine import RocmEngine
from pinwire._devices.rocm.hip import Hip, find_hip
from pinwire._devices.rocm.pins import Pins
from pinwire._linux import maps
from pinwire._log import log
from pinwire.errors import PinwireError, UnavailableError

T = TypeVar("T")
_STAGE_SIZE = 4 << 20
# The kernel lacks the runtime's IPC mode, or the runtime cannot bind that mode's socket.
_UNSHAREABLE = (hsa.STATUS_ERROR, hsa.STATUS_ERROR_INVALID_ARGUMENT)


class Owner:
    """Frees an allocation when it is dropped. At exit, that is left to the driver."""

    def __init__(self, free: Callable[[int, bool], None], address: int, is_hips: bool) -> None:
        weakref.finalize(self, free, address, is_hips).atexit = False


class Rocm(Backend):
    def __init__(self, agents: Agents, pins: Pins, number: int) -> None:
        self.device = Device("rocm", number)
        self._agents, self._hsa, self._pins = agents, agents.hsa, pins
        self._gpu = agents.gpus[number]
        self._hip: Hip | None = None
        self._fence = streams.Fence()

    def capabilities(self) -> Capabilities:
        own = frozenset({self.device.kind})
        return Capabilities(
            registers=own | {HOST.kind},
            allocates=own if self._gpu.pool is not None else frozenset(),
            accesses=own | {HOST.kind},
            detects=own,
            ipc=True,
            dmabuf=self._agents.dmabuf,
            max_allocation=self._gpu.capacity,
            max_registration=None,
            registration_cost=2e-10,
        )

    def check(self) -> None:
        self._agents.check()

    def error(self, call: str, code: int) -> Exception:
        if self._hip is not None and call.startswith("hip"):
            return self._hip.error(call, code)
        return self._hsa.error(call, code, f" on {self.device}")

    def allocate(self, nbytes: int) -> tuple[int, object]:
        self.check()
        if self._gpu.pool is None:
            raise self._lacks("pool to allocate from")
        if nbytes > self._gpu.capacity:
            raise MemoryError(
                f"cannot allocate {nbytes} bytes on {self.device}, which has {self._gpu.capacity}"
            )
        with suppress(MemoryError):
            return self._allocate(nbytes)
        releasing.settle()  # memory that was dropped may not have been freed yet
        try:
            return self._allocate(nbytes)
        except MemoryError as error:
            raise MemoryError(f"cannot allocate {nbytes} bytes: {error}") from None

    def find(self, address: int) -> Allocation | None:
        block = self._agents.block_at(address)
        if block is None or block.owner != self._gpu.agent:
            return None
        return Allocation(
            block.base, block.length, self._agents.generation_of(block), block.is_chunk
        )

    def find_managed(self, address: int) -> Allocation | None:
        """Finds managed memory that was made on this GPU. It has no generation, so it is staged."""
        ordinal = self._ordinal()
        found = None if ordinal is None else streams.find_managed(address)
        return Allocation(*found[:2]) if found and found[2] == ordinal else None

    def copy(self, target: int, source: int, nbytes: int) -> None:
        to, origin = self._pieces(target, nbytes), self._pieces(source, nbytes)
        if not to and not origin:
            # The runtime would copy with the CPU, which faults on a GPU's freed addresses.
            self._check_host(target, nbytes)
            self._check_host(source, nbytes)
        done = 0
        for end in sorted({nbytes, *to, *origin}):
            status = self._hsa.functions["hsa_memory_copy"](
                target + done, source + done, end - done
            )
            if status:
                for address, pieces in ((target, to), (source, origin)):
                    if not pieces:
                        self._check_host(address, nbytes)
                if origin or maps.allows(source, source + nbytes, "w"):
                    raise self.error("hsa_memory_copy", status)
                self._upload_staged(target + done, source + done, end - done)
            done = end
        if to:
            self._fence.wait(self)

    def pin(self, address: int, length: int) -> Pin:
        return self._pins.pin(address, length)

    def unpin(self, pin: Pin) -> None:
        self._pins.unpin(pin)

    def is_stale(self, pin: Pin) -> bool:
        return self._pins.is_stale(pin)

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        self.check()
        if not self._agents.dmabuf:
            lacking = "the kernel driver" if self._hsa.has_dmabuf else "this version of ROCm"
            raise UnavailableError(f"{self.device} cannot export a dma-buf: {lacking} lacks that")
        call, fd, offset = "hsa_amd_portable_export_dmabuf", c_int(-1), c_uint64()
        if status := self._hsa.functions[call](address, length, byref(fd), byref(offset)):
            raise self.error(call, status)
        os.set_inheritable(fd.value, False)
        return fd.value, offset.value

    def close_dmabuf(self, fd: int) -> None:
        if self._agents.inherited:
            os.close(fd)
        else:
            self._hsa.call("hsa_amd_portable_close_dmabuf", fd)

    @property
    def dlpack_number(self) -> int:
        hip = self._loaded_hip()
        ordinal = self.device.number if hip is None else hip.ordinal_of(self._gpu.bus_id)
        if ordinal is None:
            raise UnavailableError(f"HIP does not see {self.device}; check HIP_VISIBLE_DEVICES")
        return ordinal

    def record_event(self, stream: int | None, context: int = 0) -> Event | None:
        if stream is not None and (stream in (1, 2) or not -1 <= stream < 2**64):
            raise ValueError(f"{stream} is not a stream that DLPack allows for rocm memory")
        if self._loaded_hip() is None or stream == -1:
            return None
        if not stream and self._ordinal() is None:
            return None  # HIP has no work on a device that it does not see
        return streams.record(self, self.dlpack_number, stream)

    def new_stream(self) -> int:
        if (hip := self._loaded_hip()) is None:
            raise self._lacks("streams until HIP is loaded")
        return streams.run(self, self.dlpack_number, hip.new_stream, ())

    def order_streams(self, first: int, second: int) -> None:
        if not self._agents.inherited and (ordinal := self._ordinal()) is not None:
            streams.order(ordinal, first, second)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        if (ordinal := self._ordinal()) is None:
            return function(*arguments)
        return streams.run(self, ordinal, function, arguments)

    def free_memory(self) -> int | None:
        hip = self._loaded_hip()
        return None if hip is None or self._ordinal() is None else self.run(hip.free_memory)

    def new_engine(self) -> Engine:
        self._loaded_hip()
        return RocmEngine(self, self._fence, self._gpu.agent, self._agents.cpus[0])

    def export_ipc(self, allocation: Allocation) -> bytes | None:
        self.check()
        if not allocation.generation:  # a peer's stale mapping could not be detected
            return None
        status, handle = allocation_ids.export(
            allocation.base, allocation.length, allocation.generation
        )
        if status in _UNSHAREABLE:
            return None
        if status and not allocation_ids.is_current(allocation.base, allocation.generation):
            raise ValueError(f"the memory at {allocation.base:#x} on {self.device} has been freed")
        if status:
            raise self.error("hsa_amd_ipc_memory_create", status)
        return handle

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        """Takes the memory from HIP if it can, since HIP opens only its own to other GPUs."""
        hip = self._loaded_hip()
        if hip is not None and self._ordinal() is not None:
            base = self.run(hip.allocate, max(nbytes, 1))
            return base, Owner(self._free, base, True)
        call, address = "hsa_amd_memory_pool_allocate", c_void_p()
        status = self._hsa.functions[call](self._gpu.pool, max(nbytes, 1), 0, byref(address))
        if status == hsa.STATUS_ERROR_INVALID_ALLOCATION:
            raise MemoryError(self.error(call, status))
        if status or not address.value:
            raise self.error(call, status)
        return address.value, Owner(self._free, address.value, False)

    def _free(self, address: int, is_hips: bool) -> None:
        """A framework drops a tensor while its kernels are still queued, so with HIP this waits."""
        if self._agents.inherited:
            return
        try:
            ordinal = self._ordinal()
        except (PinwireError, MemoryError) as error:
            log.warning("%s", error)
            ordinal = None
        call = "hsa_amd_memory_pool_free"
        if ordinal is not None:
            streams.free_later(ordinal, address, is_hips)
        elif status := self._hsa.functions[call](address):
            log.warning("%s", self._hsa.error(call, status))

    def _ordinal(self) -> int | None:
        """Returns HIP's number for the GPU, or None if HIP is not loaded or does not see it."""
        hip = self._loaded_hip()
        return None if hip is None else hip.ordinal_of(self._gpu.bus_id)

    def _loaded_hip(self) -> Hip | None:
        self.check()
        if self._hip is None:
            hip = find_hip(self._hsa, [gpu.bus_id for gpu in self._agents.gpus])
            if hip is not None and (ordinal := hip.ordinal_of(self._gpu.bus_id)) is not None:
                self._fence.arm(ordinal, streams.run(hip, ordinal, hip.new_stream, ()))
            self._hip = hip
        return self._hip

    def _pieces(self, address: int, nbytes: int) -> list[int]:
        """Returns the offset at which each device allocation in the range ends; none for the host.

        A copy is split at these offsets, since the runtime treats a range that runs past an
        allocation as host memory.
        """
        ends: list[int] = []
        done = 0
        while done < nbytes:
            block = self._agents.block_at(address + done)
            if block is None or block.owner in self._agents.cpus:
                if not ends:
                    break
                raise ValueError(
                    f"{nbytes} bytes at {address:#x} run past their allocation on {self.device}"
                )
            done = min(block.base + block.length - address, nbytes)
            ends.append(done)
        return ends

    def _check_host(self, address: int, nbytes: int) -> None:
        if not maps.allows(address, address + nbytes, "r"):
            raise ValueError(
                f"{address:#x} is not memory of {self.device} or of the host; was it freed?"
            )

    def _upload_staged(self, target: int, source: int, nbytes: int) -> None:
        """Uploads through a temporary buffer, as the driver may not lock a read-only source."""
        stage = ctypes.create_string_buffer(min(nbytes, _STAGE_SIZE))
        for done in range(0, nbytes, _STAGE_SIZE):
            size = min(nbytes - done, _STAGE_SIZE)
            ctypes.memmove(stage, source + done, size)
            if status := self._hsa.functions["hsa_memory_copy"](target + done, stage, size):
                raise self.error("hsa_memory_copy", status)
