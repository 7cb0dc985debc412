"""The back end for one Neuron core."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from pinwire._devices.backend import Allocation, Backend, Capabilities, Pin
from pinwire._devices.names import HOST, Device
from pinwire._devices.neuron.driver import OWN_FAILURES, Driver, Failure
from pinwire._devices.neuron.engine import NeuronEngine
from pinwire._devices.neuron.library import CLOSED, FAIL_HOST_MEM_ALLOC, RESOURCE, SONAME, Library
from pinwire.errors import PinwireError, UnavailableError

_T = TypeVar("_T")
_CORES_TAKEN = (
    "a core serves one process, and a process takes them all unless NEURON_RT_VISIBLE_CORES or "
    "NEURON_RT_NUM_CORES narrows that"
)


class Neuron(Backend):
    def __init__(self, library: Library, driver: Driver, number: int) -> None:
        self.device = Device("neuron", number)
        self._library, self._driver = library, driver
        self._borrowed = weakref.WeakValueDictionary[tuple[int, int, int], object]()
        self._exports_whole = bool(library.addresses["nrt_get_dmabuf_fd"])
        self._exports_part = bool(library.addresses["nrt_get_dmabuf_fd_v2"])

    def capabilities(self) -> Capabilities:
        own = frozenset({self.device.kind})
        return Capabilities(
            registers=own | {HOST.kind},
            allocates=own,
            accesses=own | {HOST.kind},
            detects=own,
            ipc=False,
            dmabuf=self._exports_whole or self._exports_part,
            max_allocation=None,
            max_registration=None,
            registration_cost=0.0,
        )

    def check(self) -> None:
        try:
            self._driver.check()
        except Failure as failure:
            raise self.error(*failure.args) from None

    def allocate(self, nbytes: int) -> tuple[int, object]:
        if nbytes >= 2**63:
            raise MemoryError(f"cannot allocate {nbytes} bytes on {self.device}")
        try:
            return self._call(self._driver.allocate, self.device.number, max(nbytes, 1))
        except MemoryError as error:
            raise MemoryError(f"cannot allocate {nbytes} bytes: {error}") from None

    def borrow(self, handle: int) -> tuple[int, int, object]:
        base, size = self._call(self._driver.describe, handle)
        if not (base and size):
            raise ValueError(f"the tensor {handle:#x} has no memory with an address")
        key = handle, base, size
        owner = self._borrowed.get(key) or self._driver.borrow(*key, self.device.number)
        if owner is None:
            raise ValueError(
                f"the tensor {handle:#x} shares its memory with a pinwire.Tensor; use that one"
            )
        self._borrowed[key] = owner
        return base, size, owner

    def handle_for(self, address: int, length: int, memory: object) -> tuple[int, object]:
        return self._call(self._driver.slice, address, length, memory)

    def find(self, address: int) -> Allocation | None:
        found = self._driver.find(address)
        return Allocation(*found[1:]) if found and found[0] == self.device.number else None

    def copy(self, target: int, source: int, nbytes: int) -> None:
        to, origin = self._holder(target, nbytes), self._holder(source, nbytes)
        if not (to or origin):
            # It is unknown which side is on the device, so not even a write is safe.
            raise ValueError(
                f"cannot copy from {source:#x} to {target:#x}: neither is in a live tensor that "
                f"pinwire allocated on {self.device}, and libnrt reads a tensor only by its handle"
            )
        self._call(self._driver.copy, target, source, nbytes, bool(to), bool(origin))

    def pin(self, address: int, length: int) -> Pin:
        """Pins nothing, since libnrt can reach any host memory as it is."""
        return Pin(address, length, address, None)

    def unpin(self, pin: Pin) -> None:
        return

    def export_dmabuf(self, address: int, length: int) -> tuple[int, int]:
        """Exports a dma-buf. After an `UnavailableError`, the caller uses the plain address."""
        self.check()
        whole = self._holder(address, length)
        attempts = [(address, length, False)] if self._exports_part else []
        if self._exports_whole and whole:
            attempts.append((whole.base, whole.length, True))
        reason = f"{SONAME} lacks the symbol nrt_get_dmabuf_fd"
        if self._exports_whole:
            reason = f"nrt_get_dmabuf_fd needs a tensor's start, which is unknown for {address:#x}"
        for start, size, first_form in attempts:
            try:
                fd, offset = self._driver.export(start, size, first_form)
            except Failure as failure:
                call, status = failure.args
                if status in (RESOURCE, CLOSED):
                    raise self.error(call, status) from None
                reason = f"{call} gave {self._library.describe(status)}"
            else:
                os.set_inheritable(fd, False)
                return fd, offset + address - start
        raise UnavailableError(f"{self.device} memory has no dma-buf export: {reason}")

    def new_engine(self) -> NeuronEngine:
        self.check()
        return NeuronEngine(self, self._driver)

    def error(self, call: str, code: int) -> Exception:
        failure = f"{call} failed on {self.device}"
        if code in OWN_FAILURES:
            kind, reason = OWN_FAILURES[code]
            return kind(f"{failure}: {reason}")
        failure += f": {self._library.describe(code)}"
        if code == FAIL_HOST_MEM_ALLOC or (code, call) == (RESOURCE, "nrt_tensor_allocate"):
            return MemoryError(failure)
        if call == "nrt_init":
            return UnavailableError(f"{failure}; {_CORES_TAKEN}")
        if code == CLOSED:
            failure += "; the application has called nrt_close"
        return PinwireError(failure)

    def _call(self, method: Callable[..., _T], *arguments: Any) -> _T:
        self.check()
        try:
            return method(*arguments)
        except Failure as failure:
            raise self.error(*failure.args) from None

    def _holder(self, address: int, length: int) -> Allocation | None:
        """Returns the tensor that holds the whole range, or None if none holds its start."""
        found = self._driver.find(address)
        if found is None:
            return None
        core, base, size, generation = found
        if core != self.device.number:
            raise ValueError(f"{address:#x} is on neuron:{core}, not on {self.device}")
        if address + length > base + size:
            raise ValueError(
                f"{length} bytes at {address:#x} pass the end of their allocation on "
                f"{self.device}, which is {size} bytes at {base:#x}"
            )
        return Allocation(base, size, generation)
