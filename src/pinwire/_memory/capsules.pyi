from pinwire._memory.placed import Placed

__all__ = ["export"]

def export(
    placed: Placed, device: tuple[int, int], max_version: tuple[int, int] | None, copied: bool
) -> object: ...
