from typing import final

from pinwire._devices.backend import Backend
from pinwire._devices.engine import Engine
from pinwire._devices.rocm.streams import Fence

@final
class RocmEngine(Engine):
    def __init__(self, backend: Backend, fence: Fence, gpu: int, cpu: int) -> None: ...
