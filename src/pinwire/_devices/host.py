"""The back end for ordinary memory."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from pinwire._devices import mlock
from pinwire._devices.backend import Allocation, Backend, Capabilities, Pin
from pinwire._devices.names import HOST


class Host(Backend):
    """The shared heap belongs to the layer above, so its functions are passed in."""

    device = HOST

    def __init__(
        self,
        allocate: Callable[[int], np.ndarray[Any, Any]],
        find: Callable[[int], tuple[int, int] | None],
    ) -> None:
        self._allocate, self._find = allocate, find

    def capabilities(self) -> Capabilities:
        host = frozenset({HOST.kind})
        return Capabilities(
            registers=host,
            allocates=host,
            accesses=host,
            detects=host,
            ipc=True,  # peers map the heap's descriptors, so no handles are needed
            dmabuf=False,
            max_allocation=os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE,
            max_registration=mlock.limit(),
            registration_cost=2e-10,
        )

    def allocate(self, nbytes: int) -> tuple[int, object]:
        array = self._allocate(nbytes)
        return array.ctypes.data, array

    def find(self, address: int) -> Allocation | None:
        found = self._find(address)
        return None if found is None else Allocation(*found)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)  # which releases the GIL

    def pin(self, address: int, length: int) -> Pin:
        counts = mlock.lock_counts()
        counts.lock(address, address + length)
        return Pin(address, length, address, counts)

    def unpin(self, pin: Pin) -> None:
        cast(mlock.LockCounts, pin.token).unlock(pin.address, pin.address + pin.length)
