from collections.abc import Iterable
from typing import TypeVar

from typing_extensions import disjoint_base

from pinwire._linux.poller import HasFileno, Pollable
from pinwire._util.deadline import Timeout

_Item = TypeVar("_Item", bound=Waitable | HasFileno | int)

@disjoint_base
class Waitable:
    def _ready(self) -> bool: ...
    def _source(self) -> Pollable | HasFileno: ...

def wait(
    items: Iterable[_Item],
    timeout: Timeout = None,
    *,
    tag: int | None = None,
    mask: int | None = None,
) -> list[_Item]: ...
