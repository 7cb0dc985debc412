from typing import final

from pinwire._memory.device.registry import Accelerator

@final
class DeviceArray:
    @property
    def owner(self) -> object: ...
    @property
    def accelerator(self) -> Accelerator: ...

EVERY_STREAM: None
NO_STREAM: int
MIN_WAIT: float

@final
class KnownAllocation: ...

@final
class Allocations: ...
