"""Device memory for received arrays, which is used again when they have been dropped."""

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pinwire._devices.backend import Backend
from pinwire._memory.placed import Placed, c_strides

LEAST_KEPT = 256 << 20
_GRAIN = 512

Block = tuple[int, object]  # as `Backend.allocate` gives it
Request = tuple[Backend, tuple[int, ...], np.dtype[Any]]


class Recycler:
    """Keeps the memory of received arrays that have been dropped, for the next messages."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child can use none of the memory, and may find the lock held for good."""
        self._idle: OrderedDict[tuple[Backend, int], list[Block]] = OrderedDict()
        self._dropped: list[tuple[Backend, int, Block]] = []  # finalisers only append to it
        self._idle_bytes = self._most = 0
        self._guard = threading.Lock()

    def allocate(self, requests: Mapping[int, Request]) -> dict[int, Placed]:
        sizes = {
            number: -(-math.prod(shape) * dtype.itemsize // _GRAIN) * _GRAIN
            for number, (_, shape, dtype) in requests.items()
        }
        with self._guard:
            self._most = max(sum(sizes.values()), LEAST_KEPT)
            self._sort_dropped()
            found = {number: self._take(requests[number][0], n) for number, n in sizes.items()}
            self._trim()
        made = {}
        for number, (backend, shape, dtype) in requests.items():
            address, lease = 0, None
            if size := sizes[number]:
                block = found[number] or self._make(backend, size)
                address, lease = block[0], _Lease(self, backend, size, block)
            made[number] = Placed(backend, lease, address, shape, c_strides(shape, dtype), dtype)
        # A kernel may still be using memory that was dropped, be it idle here or in the back end.
        for backend in {placed.backend for placed in made.values() if placed.nbytes}:
            backend.wait_for_stream(None, None)
        return made

    def keep(self, backend: Backend, size: int, block: Block) -> None:
        if self._most:
            self._dropped.append((backend, size, block))
            self._tidy()

    def flush(self) -> None:
        """Nothing is kept from now until the next `allocate`."""
        self._most = 0
        self._tidy()

    def _tidy(self) -> None:
        """Never waits, since a finaliser may have interrupted the lock's holder."""
        if self._guard.acquire(blocking=False):
            try:
                self._sort_dropped()
                self._trim()
            finally:
                self._guard.release()

    def _make(self, backend: Backend, size: int) -> Block:
        try:
            return backend.allocate(size)
        except MemoryError:
            most = self._most
            self.flush()
            self._most = most
        return backend.allocate(size)

    def _sort_dropped(self) -> None:
        while self._dropped:
            backend, size, block = self._dropped.pop()
            self._idle.setdefault((backend, size), []).append(block)
            self._idle.move_to_end((backend, size))
            self._idle_bytes += size

    def _take(self, backend: Backend, size: int) -> Block | None:
        blocks = self._idle.get((backend, size))
        if not blocks:
            return None
        if len(blocks) == 1:
            del self._idle[backend, size]
        self._idle_bytes -= size
        return blocks.pop()

    def _trim(self) -> None:
        while self._idle_bytes > self._most:
            self._take(*next(iter(self._idle)))


class _Lease:
    __slots__ = ("_parts", "_recycler")

    def __init__(self, recycler: Recycler, backend: Backend, size: int, block: Block) -> None:
        self._recycler, self._parts = recycler, (backend, size, block)

    def __del__(self) -> None:
        self._recycler.keep(*self._parts)
