from typing import final

SONAME: str
CALLS: tuple[str, ...]

@final
class Mappings: ...

def load() -> str: ...
