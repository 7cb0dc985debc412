from typing import final

from pinwire._devices.backend import Backend
from pinwire._devices.engine import Engine

@final
class RocmEngine(Engine):
    def __init__(self, backend: Backend, functions: dict[str, int], gpu: int, cpu: int) -> None: ...
