"""What pinwire needs from a kind of memory. It speaks of addresses, never of arrays."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from pinwire._devices.names import Device
from pinwire.errors import UnavailableError


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The sets hold kinds of memory, such as "cpu". A limit of None means that there is none."""

    registers: frozenset[str]
    allocates: frozenset[str]
    accesses: frozenset[str]
    detects: frozenset[str]
    ipc: bool
    dmabuf: bool
    max_allocation: int | None
    max_registration: int | None
    registration_cost: float  # a rough figure, in seconds for each byte
    key_size: int = 0  # the domain fills this in, since the keys are its own


class Allocation(NamedTuple):
    """A whole allocation. One that later takes the same address has another `generation`."""

    base: int
    length: int
    generation: int = 0


class Pin(NamedTuple):
    """Pinned host memory. `token` is whatever the back end needs in order to undo the pin."""

    address: int
    length: int
    device_address: int
    token: object


class Backend(ABC):
    """One device. Making it loads the driver, or raises `UnavailableError` with the reason.

    Any thread may call any method, and `unpin` and `close_*` are also called by finalisers.
    A call has taken effect, for every stream, when it returns.
    """

    device: Device

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, object]:
        """The address of at least one byte, and an owner that frees them when it is dropped."""

    @abstractmethod
    def find(self, address: int) -> Allocation | None:
        """The allocation on this device that holds the address, if it knows of one."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Follows the caller's current stream. Each side is on this device or on the host.

        The ranges are not empty and do not overlap.
        """

    @abstractmethod
    def pin(self, address: int, length: int) -> Pin:
        """Makes whole pages of host memory reachable by the device. Pins may overlap.

        A shortage is a `MemoryError`.
        """

    @abstractmethod
    def unpin(self, pin: Pin) -> None:
        """Is safe after the memory has been unmapped, and in a forked child."""

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        """A descriptor for memory of this device, and the offset of `address` in it."""
        raise self._lacks("dma-buf export")

    def close_dmabuf(self, fd: int) -> None:
        os.close(fd)

    def export_ipc(self, allocation: Allocation) -> bytes:
        """A handle by which another process can map the allocation."""
        raise self._lacks("IPC handles")

    def open_ipc(self, handle: bytes, length: int) -> int:
        """The allocation's base here. "Already mapped" is an `AlreadyRegisteredError`."""
        raise self._lacks("IPC handles")

    def close_ipc(self, base: int) -> None:
        raise self._lacks("IPC handles")

    def _lacks(self, feature: str) -> UnavailableError:
        return UnavailableError(f"{self.device} memory has no {feature}")
