from typing import Self, SupportsIndex, final

@final
class Span:
    __match_args__ = ("address", "length")
    def __new__(cls, address: SupportsIndex, length: SupportsIndex) -> Self: ...
    @property
    def address(self) -> int: ...
    @property
    def length(self) -> int: ...

@final
class DmaBuf:
    __match_args__ = ("fd", "offset", "length", "base_address")
    def __new__(
        cls,
        fd: SupportsIndex,
        offset: SupportsIndex,
        length: SupportsIndex,
        base_address: SupportsIndex,
    ) -> Self: ...
    @property
    def fd(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def base_address(self) -> int: ...
