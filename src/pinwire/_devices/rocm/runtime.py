"""AMD's runtime, and the GPUs that it sees."""

import hashlib

from pinwire._devices.backend import Allocation, Runtime
from pinwire._devices.rocm.agents import Agents
from pinwire._devices.rocm.allocation_ids import RocmLocator
from pinwire._devices.rocm.backend import Rocm
from pinwire._devices.rocm.pins import Pins
from pinwire.errors import UnavailableError


class RocmRuntime(Runtime):
    def __init__(self) -> None:
        self._agents = Agents()
        self._pins = Pins(self._agents)
        self.locator = RocmLocator()
        self._numbers = {gpu.agent: number for number, gpu in enumerate(self._agents.gpus)}
        self._backends: dict[int, Rocm] = {}
        self.version, self.count = self._agents.version, len(self._agents.gpus)

    def identity(self, number: int) -> bytes:
        # Some GPUs have no UUID, and the partitions of one GPU may share a UUID.
        gpu = self._agents.gpus[number]
        return hashlib.blake2b(gpu.uuid + gpu.bus_id.encode(), digest_size=16).digest()

    def device_of(self, address: int) -> int | None:
        block = self._agents.block_at(address)
        if block is None or block.owner in self._agents.cpus:
            return None
        if block.owner not in self._numbers:
            raise UnavailableError(f"{address:#x} is on an AMD GPU that this process does not see")
        return self._numbers[block.owner]

    def find_managed(self, address: int) -> tuple[int, Allocation] | None:
        for number in range(self.count):
            if allocation := self.open(number).find_managed(address):
                return number, allocation
        return None

    def is_in_use(self, number: int) -> bool:
        return True  # HSA has no contexts, and has opened every GPU that it sees

    def open(self, number: int) -> Rocm:
        if number not in self._backends:  # if two threads race, both get the first one's
            self._backends.setdefault(number, Rocm(self._agents, self._pins, number))
        return self._backends[number]


def load() -> Runtime:
    return RocmRuntime()
