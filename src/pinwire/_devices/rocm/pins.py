"""Host memory that is locked for the GPUs."""

import mmap
import threading
from ctypes import c_void_p
from typing import NamedTuple, cast

from pinwire._devices.backend import Pin
from pinwire._devices.rocm import allocation_ids
from pinwire._devices.rocm.agents import Agents


class Lock(NamedTuple):
    start: int
    # The base and generation of each of the runtime's own host allocations in the range.
    allocations: list[tuple[int, int]]


class Pins:
    """Keeps locks apart, since HSA's unlock takes only a pointer and not a length.

    If a lock of another length starts at the same address, the new one starts a few bytes later,
    which locks the same pages.
    """

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._guard = threading.RLock()  # a finaliser may unpin in the middle of a call
        self._ends: dict[int, list[int]] = {}  # the ends of the locks at each start, all equal

    def pin(self, address: int, length: int) -> Pin:
        allocations = self._allocations_in(address, address + length)
        start = self._claim(address, address + length)
        skipped = start - address
        try:
            call = "hsa_amd_memory_lock"
            on_device = self._agents.hsa.get(call, c_void_p, start, length - skipped, None, 0)
        except BaseException:
            self._release(start)
            raise
        return Pin(address, length, on_device - skipped, Lock(start, allocations))

    def unpin(self, pin: Pin) -> None:
        if self._agents.inherited:
            return
        start = cast(Lock, pin.token).start
        try:
            self._agents.hsa.call("hsa_amd_memory_unlock", start)
        finally:
            self._release(start)

    def is_stale(self, pin: Pin) -> bool:
        return not all(
            allocation_ids.is_current(*each) for each in cast(Lock, pin.token).allocations
        )

    def _allocations_in(self, address: int, end: int) -> list[tuple[int, int]]:
        found = []
        while address < end and (block := self._agents.block_at(address)) is not None:
            if block.owner not in self._agents.cpus:
                raise ValueError(f"{address:#x} is device memory, which cannot be pinned")
            if generation := self._agents.generation_of(block):
                found.append((block.base, generation))
            address = block.base + block.length
            address += -address % mmap.PAGESIZE
        return found

    def _claim(self, address: int, end: int) -> int:
        with self._guard:
            for start in range(address, address + mmap.PAGESIZE):
                ends = self._ends.setdefault(start, [])
                if not ends or ends[0] == end:
                    ends.append(end)
                    return start
        raise MemoryError(f"too many pins of different lengths start at {address:#x}")

    def _release(self, start: int) -> None:
        with self._guard:
            self._ends[start].pop()
            if not self._ends[start]:
                del self._ends[start]
