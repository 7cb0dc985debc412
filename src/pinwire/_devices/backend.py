"""The interface that each kind of memory implements. It deals in addresses, never in arrays."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pinwire._devices.names import Device
from pinwire._devices.polling import poll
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
    registration_cost: float  # a rough figure, in seconds per byte
    key_size: int = 0  # filled in by the domain, which makes the keys


class Allocation(NamedTuple):
    """A whole allocation. One that later takes the same address has another `generation`."""

    base: int
    length: int
    generation: int = 0
    is_chunk: bool = False  # one chunk of a larger range, so an array may continue in the next
    context: int = 0  # its CUDA context, or 0 for the primary one
    segment: tuple[int, int] = (0, 0)  # the base and length of that larger range, if known


class Pin(NamedTuple):
    """Pinned host memory. `token` is whatever the back end needs in order to undo the pin."""

    address: int
    length: int
    device_address: int
    token: object


class Backend(ABC):
    """One device. The constructor loads the driver, or raises `UnavailableError` with the reason.

    Any thread may call any method, and `unpin` and `close_*` are also called by finalisers.
    A call has taken effect, for every stream, when it returns.
    """

    device: Device

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Allocates at least one byte, and returns its address and an owner that frees it."""

    @abstractmethod
    def find(self, address: int) -> Allocation | None:
        """Returns the allocation on this device that holds the address now, or None.

        Where an address range is mapped in chunks, each chunk is an allocation.
        """

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies without waiting for the user's streams. Each side is on this device or the host.

        The ranges are not empty and do not overlap.
        """

    @abstractmethod
    def pin(self, address: int, length: int) -> Pin:
        """Makes whole pages of host memory reachable by the device. Pins may overlap.

        Raises `MemoryError` if resources run short.
        """

    @abstractmethod
    def unpin(self, pin: Pin) -> None:
        """Undoes a pin. It is safe after the memory has been unmapped, and in a forked child."""

    def is_stale(self, pin: Pin) -> bool:
        """Returns whether the driver has freed the pinned memory, which need not unmap it."""
        return False

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        """Returns a dma-buf descriptor for device memory, and the offset of `address` in it."""
        raise self._lacks("dma-buf export")

    def close_dmabuf(self, fd: int) -> None:
        os.close(fd)

    # The remaining methods matter only for accelerators.

    @property
    def dlpack_number(self) -> int:
        """The device's number as DLPack and the frameworks count it."""
        return self.device.number

    @property
    def may_keep_idle_pins(self) -> bool:
        """False if a pin that outlives its memory would misdirect other copies at that address."""
        return True

    def check(self) -> None:
        """Raises `UnavailableError` in a child forked after the driver was started."""
        return

    def wait_for_stream(self, stream: int | None, timeout: float | None, context: int = 0) -> None:
        """Waits for the work that is queued now on a stream, numbered as DLPack does.

        A `stream` of None stands for all work on the device. The wait ends early with
        `TimeoutError` or on Ctrl-C. `context` is that of the memory's `Allocation`.
        """
        event = self.record_event(stream, context)
        if event is not None and not poll(lambda: event.is_complete(self), timeout):
            busy = "a stream" if stream is None else f"stream {stream:#x}"
            raise TimeoutError(f"{busy} of {self.device} is still busy after {timeout} s")

    def record_event(self, stream: int | None, context: int = 0) -> "Event | None":
        """Returns an event for the work that `wait_for_stream` waits for, or None if it is done."""
        return None

    def new_stream(self) -> int:
        """Creates a stream that waits for no other, and lasts as long as the process."""
        raise self._lacks("streams")

    def order_streams(self, first: int, second: int) -> None:
        """Makes later work on `second` wait for what `first` has queued now. It never raises."""
        return

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a framework's function with this device current, leaving graph captures intact."""
        return function(*arguments)

    def free_memory(self) -> int | None:
        """Returns the free bytes on the device, or None if the driver does not report them."""
        return None

    def borrow(self, handle: int) -> tuple[int, int, object]:
        """Returns the address and size of the memory behind the application's handle.

        The back end can reach that memory for as long as the third result lives.
        """
        raise self._lacks("handles")

    def handle_for(self, address: int, length: int, memory: object) -> tuple[int, object]:
        """Returns a vendor's handle for a range, and its owner, which keeps `memory` alive."""
        raise self._lacks("handles")

    def new_engine(self) -> "Engine":
        raise self._lacks("engine")

    def export_ipc(self, allocation: Allocation) -> bytes | None:
        """Returns the handle by which another process maps the allocation.

        The driver is asked only once. The handle is empty if a file descriptor is used instead, and
        None if the memory cannot be shared.
        Memory from `allocate` can be shared if any memory on the device can.
        """
        return None

    def error(self, call: str, code: int) -> Exception:
        """Returns the exception for a failed driver call, with its name and the vendor's text.

        Running out of memory gives a `MemoryError`.
        """
        return PinwireError(f"{call} failed on {self.device} with status {code}")

    def _lacks(self, feature: str) -> UnavailableError:
        return UnavailableError(f"{self.device} memory has no {feature}")


class Runtime(ABC):
    """One vendor's library. The constructor raises `UnavailableError` if there is no device."""

    version: str
    count: int
    locator: "Locator | None" = None

    @abstractmethod
    def identity(self, number: int) -> bytes:
        """Returns 16 bytes that identify the device in every process on this host, or zeros."""

    @abstractmethod
    def device_of(self, address: int) -> int | None:
        """Returns the number of the address's device, or None for host memory, pinned or not."""

    def find_managed(self, address: int) -> tuple[int, Allocation] | None:
        """Returns the device and allocation of managed memory that `device_of` does not see."""
        return None

    def is_in_use(self, number: int) -> bool:
        """Returns whether anything in this process is known to use the device."""
        return False

    @abstractmethod
    def open(self, number: int) -> Backend:
        """Makes the device's back end. The caller has checked the number, and keeps the result."""
