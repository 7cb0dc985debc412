from typing import final

from pinwire._transport.fabric.library import Provider

@final
class FabricDomain:
    def __init__(self, choice: Provider, like_hardware: bool = False) -> None: ...
    def close(self) -> None: ...
