from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class Link:
    @property
    def name(self) -> str: ...
    def stats(self) -> dict[str, Any]: ...
