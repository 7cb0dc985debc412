"""The initialised HSA runtime: its agents, and which of them an address belongs to."""

import ctypes
import mmap
from bisect import bisect_left
from ctypes import byref, c_bool, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import NamedTuple

from pinwire._devices.rocm import allocation_ids, calls, hsa
from pinwire._linux.fork import current_generation
from pinwire.errors import PinwireError, UnavailableError

_NOT_ALLOCATED = (
    hsa.EXT_POINTER_TYPE_UNKNOWN,
    hsa.EXT_POINTER_TYPE_LOCKED,
    hsa.EXT_POINTER_TYPE_RESERVED_ADDR,
)


class Gpu(NamedTuple):
    agent: int
    pool: int | None
    capacity: int
    uuid: bytes  # 16 characters, or empty
    bus_id: str  # as in 0000:1a:00.0


class Block(NamedTuple):
    """An allocation that the runtime made or mapped. The owner is 0 for a hidden GPU."""

    base: int
    length: int
    owner: int
    is_chunk: bool = False  # a part of a range of mapped virtual memory


class Agents:
    """The runtime is never shut down once it has a GPU, since users' memory may outlive us."""

    def __init__(self) -> None:
        self.hsa = hsa.Hsa()
        self._fork_generation = current_generation()
        calls.bind(self.hsa.addresses)
        if status := self.hsa.functions["hsa_init"]():
            absent = status == hsa.STATUS_ERROR_OUT_OF_RESOURCES
            hint = "no AMD GPU or driver was found" if absent else "ROCm cannot start"
            raise UnavailableError(f"{hint}: hsa_init failed: {self.hsa.describe(status)}")
        try:
            self._survey()
        except BaseException as error:
            self.hsa.functions["hsa_shut_down"]()
            if isinstance(error, PinwireError | MemoryError):
                raise UnavailableError(f"ROCm is of no use: {error}") from None
            raise

    @property
    def inherited(self) -> bool:
        return self._fork_generation != current_generation()

    def check(self) -> None:
        # After a fork, the runtime itself would report device memory as host memory.
        if self.inherited:
            raise UnavailableError(
                "ROCm was started before this process was forked, and does not survive a fork; "
                "start the process with the spawn method"
            )

    def block_at(self, address: int) -> Block | None:
        block = self._describe(address)
        return self._chunk_around(address, block) if block and block.is_chunk else block

    def _chunk_around(self, address: int, chunk: Block) -> Block:
        """Returns a range of mapped virtual memory that holds the address.

        For such memory, as in PyTorch's expandable segments, the runtime gives the size of a chunk
        but not where it starts. So the range is cut at multiples of that size instead, and where
        the mapped memory ends.
        """

        def is_mapped(page: int) -> bool:
            found = self._describe(page)
            return found is not None and found.is_chunk and found.owner == chunk.owner

        start, page = address - address % chunk.length, address - address % mmap.PAGESIZE
        before = range(start, page, mmap.PAGESIZE)
        after = range(page, start + chunk.length, mmap.PAGESIZE)
        low, high = start, after.stop
        if before and not is_mapped(before[0]):
            low += bisect_left(before, True, key=is_mapped) * mmap.PAGESIZE
        if not is_mapped(after[-1]):
            high = after[bisect_left(after, True, key=lambda page: not is_mapped(page))]
        return Block(low, high - low, chunk.owner, True)

    def _describe(self, address: int) -> Block | None:
        self.check()
        if not address:
            return None
        info = hsa.PointerInfo(size=ctypes.sizeof(hsa.PointerInfo))
        self.hsa.call("hsa_amd_pointer_info", address, byref(info), None, None, None)
        base = info.agentBaseAddress or 0
        if info.type in _NOT_ALLOCATED or not base <= address < base + info.sizeInBytes:
            return None
        is_chunk = info.type == hsa.EXT_POINTER_TYPE_HSA_VMEM
        return Block(base, info.sizeInBytes, info.agentOwner, is_chunk)

    def generation_of(self, block: Block) -> int:
        """Returns the block's generation, or 0 if the runtime would not report its free.

        That is the case for imported memory, and for mapped virtual memory.
        """
        if block.is_chunk:
            return 0
        status, generation = allocation_ids.generation_of(block.base, block.length)
        if status and status != hsa.STATUS_ERROR_INVALID_ALLOCATION:
            raise self.hsa.error("hsa_amd_register_deallocation_callback", status)
        return generation

    def _survey(self) -> None:
        get = self.hsa.get
        kinds = {
            agent: get("hsa_agent_get_info", c_int, agent, hsa.AGENT_INFO_DEVICE)
            for agent in self.hsa.collect("hsa_iterate_agents")
        }
        self.cpus = [agent for agent, kind in kinds.items() if kind == hsa.DEVICE_TYPE_CPU]
        self.gpus = [self._gpu(key) for key, kind in kinds.items() if kind == hsa.DEVICE_TYPE_GPU]
        if not self.gpus or not self.cpus:
            raise UnavailableError(f"its runtime sees no {'CPU' if self.gpus else 'GPU'} devices")
        self._probe_driver()
        parts = hsa.SYSTEM_INFO_VERSION_MAJOR, hsa.SYSTEM_INFO_VERSION_MINOR
        self.version = ".".join(str(get("hsa_system_get_info", c_uint16, part)) for part in parts)
        self.dmabuf = self.hsa.has_dmabuf and self._kernel_has_dmabuf()

    def _probe_driver(self) -> None:
        """Fails if a framework started the runtime before a fork. Only a driver call shows that."""
        page = (ctypes.c_char * 1).from_buffer(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
        call = "hsa_amd_memory_lock"
        status = self.hsa.functions[call](page, mmap.PAGESIZE, None, 0, byref(c_void_p()))
        if not status:
            self.hsa.call("hsa_amd_memory_unlock", page)
        elif status != hsa.STATUS_ERROR_OUT_OF_RESOURCES:
            error = self.hsa.error(call, status)
            raise UnavailableError(f"{error}; was it started before this process was forked?")

    def _kernel_has_dmabuf(self) -> bool:
        call, answer = "hsa_system_get_info", c_bool()
        status = self.hsa.functions[call](hsa.AMD_SYSTEM_INFO_DMABUF_SUPPORTED, byref(answer))
        # The runtime is too old to say, so let an export find out.
        if status == hsa.STATUS_ERROR_INVALID_ARGUMENT:
            return True
        if status:
            raise self.hsa.error(call, status)
        return answer.value

    def _gpu(self, agent: int) -> Gpu:
        get = self.hsa.get
        pools = self.hsa.collect("hsa_amd_agent_iterate_memory_pools", agent)
        pool, capacity = next(filter(self._suits, pools), None), 0
        if pool is not None:
            size = hsa.AMD_MEMORY_POOL_INFO_SIZE
            capacity = get("hsa_amd_memory_pool_get_info", c_size_t, pool, size)
        uuid = get("hsa_agent_get_info", ctypes.c_char * 64, agent, hsa.AMD_AGENT_INFO_UUID)[4:]
        domain = get("hsa_agent_get_info", c_uint32, agent, hsa.AMD_AGENT_INFO_DOMAIN)
        bdf = get("hsa_agent_get_info", c_uint32, agent, hsa.AMD_AGENT_INFO_BDFID)
        bus_id = f"{domain:04x}:{bdf >> 8 & 0xFF:02x}:{bdf >> 3 & 0x1F:02x}.{bdf & 7}"
        return Gpu(agent, pool, capacity, uuid if len(uuid) == 16 else b"", bus_id)

    def _suits(self, pool: int) -> bool:
        get, call = self.hsa.get, "hsa_amd_memory_pool_get_info"
        return bool(
            get(call, c_int, pool, hsa.AMD_MEMORY_POOL_INFO_SEGMENT) == hsa.AMD_SEGMENT_GLOBAL
            and get(call, c_bool, pool, hsa.AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED)
            and get(call, c_uint32, pool, hsa.AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)
            & hsa.AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
        )
