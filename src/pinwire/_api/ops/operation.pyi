from typing import Any, final

from pinwire._api.endpoint import Held

@final
class Status:
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def path(self) -> str: ...
    @property
    def value(self) -> Any: ...

@final
class Claim: ...

@final
class Operation(Held): ...
