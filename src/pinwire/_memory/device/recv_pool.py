"""A pool of device memory from the driver, for received arrays."""

import threading
from collections import OrderedDict
from collections.abc import Mapping

from pinwire._devices.backend import Backend

MIN_KEPT = 256 << 20
_FINEST_GRAIN, _COARSEST_GRAIN = 512, 32 << 20

Block = tuple[int, object]  # as `Backend.allocate` gives it


def size_class(nbytes: int) -> int:
    """Rounds a size up by at most an eighth, so that arrays of similar sizes share blocks."""
    grain = min(max(1 << nbytes.bit_length() >> 4, _FINEST_GRAIN), _COARSEST_GRAIN)
    return nbytes + -nbytes % grain


class Recycler:
    """Keeps the memory of received arrays that have been dropped, for the next messages."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Empties the pool. A forked child cannot use the memory, and may find the lock held."""
        self._idle: OrderedDict[tuple[Backend, int], list[Block]] = OrderedDict()
        self._dropped: list[tuple[Backend, int, Block]] = []  # finalisers only append to it
        self._idle_bytes = self._most = 0
        self._guard = threading.Lock()

    def allocate(
        self, requests: Mapping[int, tuple[Backend, int]], exact: bool
    ) -> tuple[dict[int, Block], set[Backend]]:
        """Returns the blocks, and the devices on which a kernel may still use a recycled one."""
        sizes = {number: n if exact else size_class(n) for number, (_, n) in requests.items()}
        with self._guard:
            self._most = max(sum(sizes.values()), MIN_KEPT)
            self._sort_dropped()
            found = {number: self._take(requests[number][0], n) for number, n in sizes.items()}
            self._trim()
        made: dict[int, Block] = dict.fromkeys(requests, (0, None))
        for number, (backend, _) in requests.items():
            if size := sizes[number]:
                block = found[number] or backend.allocate(size)
                made[number] = block[0], _Lease(self, backend, size, block)
        return made, {requests[number][0] for number, block in found.items() if block}

    def keep(self, backend: Backend, size: int, block: Block) -> None:
        if self._most:
            self._dropped.append((backend, size, block))
            self._tidy()

    def flush(self) -> None:
        """Frees the idle blocks, and keeps no more until the next `allocate`."""
        self._most = 0
        self._tidy()

    def _tidy(self) -> None:
        """Trims the pool only if the lock is free: a finaliser may have interrupted its holder."""
        if self._guard.acquire(blocking=False):
            try:
                self._sort_dropped()
                self._trim()
            finally:
                self._guard.release()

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
