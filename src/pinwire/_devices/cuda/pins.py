"""Provides pins that may overlap, although the driver refuses to register a byte twice.

A pin shares the registrations that it overlaps and registers the gaps between them. What the
application has pinned itself is skipped, and never undone.
"""

import mmap
import threading
from bisect import bisect_left, bisect_right, insort
from collections import deque
from ctypes import c_uint64
from dataclasses import dataclass

from pinwire._devices.backend import Pin
from pinwire._devices.cuda import driver as cu
from pinwire._devices.cuda.context import Context
from pinwire._linux import maps
from pinwire.errors import UnavailableError

_FLAGS = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
# These are the codes with which drivers refuse read-only memory.
_REFUSALS = (
    cu.CUDA_ERROR_INVALID_VALUE,
    cu.CUDA_ERROR_OPERATING_SYSTEM,
    cu.CUDA_ERROR_NOT_PERMITTED,
)


@dataclass(eq=False)
class Registration:
    start: int
    end: int
    context: Context
    holders: int = 1


class Pins:
    """The pins of all devices together, since a registration applies to every context."""

    def __init__(self) -> None:
        self._sorted: list[Registration] = []
        self._guard = threading.RLock()
        self._busy = False
        self._dropped: deque[Registration] = deque()

    def pin(self, context: Context, start: int, end: int, read_only_too: bool) -> Pin:
        held: list[Registration] = []
        with self._guard:
            if self._busy:
                raise RuntimeError("cannot pin memory in code that has interrupted other pinning")
            try:
                self._busy = True
                low = start
                for shared in self._overlapping(start, end):
                    shared.holders += 1
                    held.append(shared)
                    self._register(context, low, shared.start, read_only_too, held)
                    low = shared.end
                self._register(context, low, end, read_only_too, held)
                return Pin(start, end - start, _device_address(context, start, held), held)
            except BaseException:
                self._dropped += held
                raise
            finally:
                self._busy = False
                self._settle()

    def unpin(self, held: list[Registration]) -> None:
        with self._guard:
            while held:
                self._dropped.append(held.pop())
            self._settle()

    def _settle(self) -> None:
        # A finaliser may unpin in the middle of a change. The interrupted call then drops its pins.
        while self._dropped and not self._busy:
            try:
                self._busy = True
                if self._dropped:
                    self._drop(self._dropped.popleft())
            finally:
                self._busy = False

    def _drop(self, registration: Registration) -> None:
        registration.holders -= 1
        if not registration.holders:
            del self._sorted[bisect_left(self._sorted, registration.start, key=_start)]
            registration.context.release("cuMemHostUnregister", registration.start)

    def _overlapping(self, start: int, end: int) -> list[Registration]:
        first = bisect_right(self._sorted, start, key=lambda registration: registration.end)
        return self._sorted[first : bisect_left(self._sorted, end, key=_start)]

    def _register(
        self, context: Context, start: int, end: int, read_only_too: bool, held: list[Registration]
    ) -> None:
        todo = [(start, end)]
        while todo:
            start, end = todo.pop()
            if start >= end:
                continue
            if foreign_end := _end_of_pin(context, start):
                todo.append((foreign_end, end))
                continue
            code = context.attempt("cuMemHostRegister_v2", start, end - start, _FLAGS)
            # Only read-only memory gets a read-only pin, since copies into such a pin fail.
            if code in _REFUSALS and read_only_too and not maps.allows(start, end, "w"):
                flags = _FLAGS | cu.CU_MEMHOSTREGISTER_READ_ONLY
                code = context.attempt("cuMemHostRegister_v2", start, end - start, flags)
            if not code:
                held.append(Registration(start, end, context))
                insort(self._sorted, held[-1], key=_start)
            elif code != cu.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
                raise context.driver.error("cuMemHostRegister_v2", code, context.device)
            elif (first := start // mmap.PAGESIZE) < (last := (end - 1) // mmap.PAGESIZE):
                # The driver does not say where the other pin is, so we halve the range down to
                # the page that it starts in. That page is pinned as a whole already.
                middle = (first + last + 1) // 2 * mmap.PAGESIZE
                todo += [(middle, end), (start, middle)]


def _start(registration: Registration) -> int:
    return registration.start


def _end_of_pin(context: Context, address: int) -> int:
    """Returns the end of the pin that holds the address, or 0 if there is none."""
    kind, start, size = context.driver.describe(
        address,
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        cu.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        cu.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    )
    if not kind:
        return 0
    # The driver may give the range in device addresses. Then only this page is known to be pinned.
    inside = start <= address < start + size
    return start + size if inside else address + mmap.PAGESIZE - address % mmap.PAGESIZE


def _device_address(context: Context, start: int, held: list[Registration]) -> int:
    probes = [registration.start for registration in held]
    if not probes and _end_of_pin(context, start):
        probes = [start]
    shifts = {
        context.fetch(c_uint64, "cuMemHostGetDevicePointer_v2", address, 0) - address
        for address in probes
    } or {0}
    if len(shifts) > 1:
        raise UnavailableError(
            f"{context.device} cannot see the memory at {start:#x} as one range, because parts of "
            "it were pinned earlier; close their regions first"
        )
    return start + shifts.pop()
