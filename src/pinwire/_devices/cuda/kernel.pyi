from typing import final

PTX: bytes

@final
class Kernel:
    def forbid(self) -> None: ...
