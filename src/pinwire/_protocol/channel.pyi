from typing_extensions import disjoint_base

@disjoint_base
class Channel:
    @property
    def shut(self) -> bool: ...
