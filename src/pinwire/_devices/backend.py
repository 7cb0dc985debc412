"""What pinwire needs from a kind of memory. It speaks of addresses, never of arrays."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pinwire._devices.names import Device
from pinwire.errors import PinwireError, UnavailableError

if TYPE_CHECKING:
    from pinwire._devices.engine import Engine, Event, Locator

T = TypeVar("T")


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
    is_chunk: bool = False  # of a larger range, so that an array may go on into the next
    context: int = 0  # the CUDA context that it belongs to, unless that is the primary one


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
        """The allocation on this device that holds the address now, if it knows of one.

        Where an address range is mapped in chunks, each chunk is an allocation.
        """

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Waits for no stream of the user's. Each side is on this device or on the host.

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

    def is_stale(self, pin: Pin) -> bool:
        """Whether the driver has freed the pinned memory, which it may do without unmapping it."""
        return False

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        """A descriptor for memory of this device, and the offset of `address` in it."""
        raise self._lacks("dma-buf export")

    def close_dmabuf(self, fd: int) -> None:
        os.close(fd)

    # The rest is for accelerators.

    @property
    def dlpack_number(self) -> int:
        """The device's number as frameworks count."""
        return self.device.number

    @property
    def may_keep_idle_pins(self) -> bool:
        """False where a pin that has outlived its memory would mislead copies that never asked."""
        return True

    def check(self) -> None:
        """Raises `UnavailableError` in a child forked after the driver was started."""
        return

    def wait_for_stream(self, stream: int | None, timeout: float | None, context: int = 0) -> None:
        """Waits for the work that is queued now on a stream, numbered as DLPack does.

        None stands for all work on the device. Raises `TimeoutError`, and Ctrl-C ends it; for None
        both may have to wait for the work. `context` is that of the memory's `Allocation`.
        """
        return

    def record_event(self, stream: int | None, context: int = 0) -> "Event | None":
        """For the same work as `wait_for_stream`, or None if that has ended.

        A back end without events waits for it.
        """
        self.wait_for_stream(stream, None, context)
        return None

    def new_stream(self) -> int:
        """One that waits for no other, and lasts as long as the process."""
        raise self._lacks("streams")

    def order_streams(self, first: int, second: int) -> None:
        """Has later work on `second` wait for what `first` has queued now. It never raises."""
        return

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a framework, with this device current and without harm to any graph capture."""
        return function(*arguments)

    def free_memory(self) -> int | None:
        """In bytes, where the driver tells."""
        return None

    def new_engine(self) -> "Engine":
        raise self._lacks("engine")

    def export_ipc(self, allocation: Allocation) -> bytes | None:
        """The handle by which another process maps the allocation, asking the driver only once.

        It is empty if a descriptor serves instead, and None if the memory cannot be shared.
        What `allocate` gives can be shared, if anything on the device can.
        """
        return None

    def error(self, call: str, code: int) -> Exception:
        """Names the call and gives the vendor's text. A shortage is a `MemoryError`."""
        return PinwireError(f"{call} failed on {self.device} with status {code}")

    def _lacks(self, feature: str) -> UnavailableError:
        return UnavailableError(f"{self.device} memory has no {feature}")


class Runtime(ABC):
    """One vendor's library. Making it raises `UnavailableError` unless there is a device."""

    version: str
    count: int
    locator: "Locator | None" = None

    @abstractmethod
    def identity(self, number: int) -> bytes:
        """16 bytes that name the device in every process on this host, or zeros."""

    @abstractmethod
    def device_of(self, address: int) -> int | None:
        """The number of the device whose memory this is. None for host memory, pinned or not."""

    def is_in_use(self, number: int) -> bool:
        """Whether anything in this process is known to have a context on the device."""
        return False

    @abstractmethod
    def open(self, number: int) -> Backend:
        """The caller has checked the number, and keeps the back end."""
