"""Lets a module here have every name of the standard module that it stands for."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def fall_back(name: str, standard: ModuleType) -> Callable[[str], Any]:
    """Returns a `__getattr__` for the module of that name."""

    def find(attribute: str) -> Any:
        if attribute.startswith("__") or not hasattr(standard, attribute):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(standard, attribute)

    return find
