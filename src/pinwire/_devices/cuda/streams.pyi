from typing import final

from pinwire._devices.backend import Backend
from pinwire._devices.engine import Event

@final
class CudaEvent(Event): ...

def record(backend: Backend, context: int, stream: int) -> Event | None: ...
def order(context: int, first: int, second: int) -> None: ...
