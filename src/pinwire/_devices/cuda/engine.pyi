from typing_extensions import disjoint_base

from pinwire._devices.backend import Backend
from pinwire._devices.cuda.kernel import Kernel
from pinwire._devices.engine import Engine, Locator

class CudaLocator(Locator): ...

@disjoint_base
class CudaEngine(Engine):
    def __init__(self, backend: Backend, kernel: Kernel, context: int, max_pitch: int) -> None: ...
    def transfer(
        self, target: int, source: int, nbytes: int, to_device: bool, from_device: bool
    ) -> None: ...
