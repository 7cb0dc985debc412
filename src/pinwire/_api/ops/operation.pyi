from typing import final

from pinwire._api.endpoint import Held

@final
class Claim: ...

@final
class Operation(Held): ...
