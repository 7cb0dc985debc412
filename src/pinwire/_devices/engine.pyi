from typing_extensions import disjoint_base

from pinwire._devices.backend import Backend

@disjoint_base
class Engine:
    @property
    def backend(self) -> Backend: ...

@disjoint_base
class Event:
    def is_complete(self, backend: Backend) -> bool: ...

@disjoint_base
class Locator: ...
