"""Memory that a domain has registered."""

import weakref
from contextlib import ExitStack
from typing import Self, final

from pinwire._devices.backend import Backend
from pinwire._linux.fork import current_generation
from pinwire._memory.domain import rkey
from pinwire._memory.domain.rkey import Key
from pinwire._memory.rcache.keys import DmaBuf
from pinwire.errors import ClosedError


@final
class Region:
    """A memory registration, which keeps its array alive and registered until closed or dropped."""

    def __init__(self, key: Key, domain: Backend, memory: Backend, undo: ExitStack) -> None:
        """`memory` is the back end of the array itself. Closing `undo` ends the registration."""
        self._key, self._domain, self._memory, self._undo = key, domain, memory, undo
        self._generation = current_generation()
        self._dmabuf: DmaBuf | None = None
        self._finish = weakref.finalize(self, undo.close)
        self._finish.atexit = False

    @property
    def device_address(self) -> int:
        """Where the domain's device sees the array's lowest byte."""
        self._check_open()
        return self._key.device_address

    def pack_key(self) -> bytes:
        """Returns the region's key as bytes, for a domain's `unpack_key`."""
        self._check_open()
        return rkey.pack(self._key, self._domain.device)

    def export_dmabuf(self) -> DmaBuf:
        """Exports the region as a dma-buf. The region owns the descriptor, and closes it."""
        self._check_open()
        if self._dmabuf is None:
            address, _, length = self._key
            if not length and self._memory.capabilities().dmabuf:
                raise ValueError("an empty region has no dma-buf")
            fd, offset = self._memory.export_dmabuf(address, length)
            self._undo.callback(self._memory.close_dmabuf, fd)
            self._dmabuf = DmaBuf(fd, offset, length, address - offset)
        return self._dmabuf

    def close(self) -> None:
        """Ends the registration, and drops the reference to the array."""
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self._finish.alive else "closed "
        return f"<{state}region of {self._key.length} bytes at {self._key.address:#x}>"

    def _check_open(self) -> None:
        if self._generation != current_generation():
            raise ClosedError("the region belongs to the parent process; register the array again")
        if not self._finish.alive:
            raise ClosedError("the region is closed")
