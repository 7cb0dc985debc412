__all__ = ["export"]

def export(
    array: object, device: tuple[int, int], max_version: tuple[int, int] | None, copied: bool
) -> object: ...
