from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class Link:
    @property
    def name(self) -> str: ...
    def stats(self) -> dict[str, Any]: ...

@disjoint_base
class ZeroCopyOps: ...

@disjoint_base
class RdmaOps: ...

@disjoint_base
class CmaOps: ...
