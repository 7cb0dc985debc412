"""Device allocations.

An IPC handle exposes the whole 2 MiB block around an allocation, so we only ever ask the driver
for whole blocks. Small allocations share a block, which also saves driver calls and peer mappings.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_uint64

from pinwire._devices.cuda.context import Context

BLOCK = 2 << 20
_MIN_SLOT = 512  # the driver's own alignment


class _Block:
    def __init__(self, context: Context, nbytes: int) -> None:
        self.base = context.fetch(c_uint64, "cuMemAlloc_v2", nbytes)
        self.vacant: list[int] = []
        self.dropped: list[int] = []  # slots that a kernel may still be using
        weakref.finalize(self, context.release, "cuMemFree_v2", self.base).atexit = False


_Roomy = weakref.WeakValueDictionary[int, _Block]


class _Slot:
    """A part of a block, which it keeps alive. It takes no lock, as it may be freed anywhere."""

    __slots__ = ("__weakref__", "_address", "_block", "_roomy")

    def __init__(self, block: _Block, address: int, roomy: _Roomy) -> None:
        self._block, self._address, self._roomy = block, address, roomy

    def __del__(self) -> None:
        self._block.dropped.append(self._address)
        self._roomy[self._block.base] = self._block


class Heap:
    def __init__(self, context: Context, wait_for_device: Callable[[], None]) -> None:
        self._context, self._wait_for_device = context, wait_for_device
        self._roomy: dict[int, _Roomy] = {}  # the blocks that may have room, by slot size

    def allocate(self, nbytes: int) -> tuple[int, object]:
        if nbytes > BLOCK // 2:
            block = _Block(self._context, nbytes + -nbytes % BLOCK)
            return block.base, block
        size = max(_MIN_SLOT, 1 << (nbytes - 1).bit_length())
        if (roomy := self._roomy.get(size)) is None:
            roomy = self._roomy.setdefault(size, _Roomy())
        while True:
            block = self._block_with_room(roomy, size)
            if not block.vacant:
                self._reclaim(block, roomy)
            with suppress(IndexError):  # another thread took the last slot
                address = block.vacant.pop()
                if block.vacant or block.dropped:
                    roomy[block.base] = block
                return address, _Slot(block, address, roomy)

    def _reclaim(self, block: _Block, roomy: _Roomy) -> None:
        """Waits for the device, and then makes the block's dropped slots vacant.

        One wait serves them all, so the caller uses up the vacant slots first.
        """
        slots = []
        try:
            with suppress(IndexError):
                while True:
                    slots.append(block.dropped.pop())
            self._wait_for_device()
        except BaseException:
            block.dropped += slots
            roomy[block.base] = block
            raise
        block.vacant += slots

    def _block_with_room(self, roomy: _Roomy, size: int) -> _Block:
        with suppress(KeyError):
            return roomy.popitem()[1]
        block = _Block(self._context, BLOCK)
        block.vacant += reversed(range(block.base, block.base + BLOCK, size))
        return block
