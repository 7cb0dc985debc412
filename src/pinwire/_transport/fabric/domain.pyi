from typing import final

from pinwire._transport.fabric.library import Choice

@final
class Domain:
    def __init__(self, choice: Choice, like_hardware: bool = False) -> None: ...
    def close(self) -> None: ...
