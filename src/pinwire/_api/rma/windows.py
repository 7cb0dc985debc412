"""The two ends of a window."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pinwire._api.rma import access, rkey
from pinwire._api.rma.arrays import Exposure
from pinwire._api.rma.rkey import WindowTerms
from pinwire._util.deadline import Timeout
from pinwire._util.interrupts import suppress
from pinwire.errors import PinwireError

if TYPE_CHECKING:
    from pinwire._api.connection import Connection
    from pinwire._api.ops.status import Status
    from pinwire._api.request import Request

OPEN_TIMEOUT = 1.0  # bounds the wait for a stopped owner; each read and write is checked anyway
FENCE_TIMEOUT = 0.1
FENCE_TURNS = 100  # how often to retry while the owner is runnable but has not answered


class Window:
    """The owner's end of a window. Dropping it does not close the window."""

    def __init__(self, connection: Connection, exposure: Exposure, key: bytes) -> None:
        self._connection, self._exposure, self._key = connection, weakref.ref(exposure), key

    @property
    def key(self) -> bytes:
        """The key to pass to `open_window` at the other end of this connection."""
        return self._key

    def close(self) -> None:
        """Closes the window and releases its arrays. No write lands after this returns."""
        if (exposure := self._exposure()) is not None:
            exposure.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pinwire window{', closed' if self._exposure() is None else ''}>"


class RemoteWindow:
    """The peer's end of a window. `rows` index the window, and `local_rows` index `local`."""

    def __init__(self, connection: Connection, terms: WindowTerms) -> None:
        self._connection, self._terms = connection, terms

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each of the window's arrays."""
        return self._terms.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the window's arrays."""
        return self._terms.dtype

    @property
    def writable(self) -> bool:
        """Whether the owner allows `write`."""
        return self._terms.writable

    def read(
        self,
        local: object,
        rows: object = None,
        local_rows: object = None,
        *,
        timeout: Timeout = None,
    ) -> Status:
        """Copies the window's `rows` to `local_rows`."""
        endpoint = self._connection._source()
        return access.run(endpoint, self._terms, local, rows, local_rows, None, timeout)

    def write(
        self,
        local: object,
        rows: object = None,
        local_rows: object = None,
        *,
        timeout: Timeout = None,
    ) -> Status:
        """Copies `local_rows` to the window's `rows`, and returns when the owner can see them."""
        endpoint = self._connection._source()
        return access.run(endpoint, self._terms, local, rows, local_rows, self._fence, timeout)

    def iread(self, local: object, rows: object = None, local_rows: object = None) -> Request:
        """Starts a `read`. Leave those rows of `local` alone until the request has finished."""
        return access.start(self._connection._source(), self._terms, local, rows, local_rows, None)

    def iwrite(self, local: object, rows: object = None, local_rows: object = None) -> Request:
        """Starts a `write`. Leave those rows of `local` unchanged until it has finished."""
        endpoint = self._connection._source()
        return access.start(endpoint, self._terms, local, rows, local_rows, self._fence)

    def _fence(self) -> None:
        """Waits until the owner has finished any part of a withdrawn write that it is copying."""
        with suppress(PinwireError):
            endpoint = self._connection._source()
            for _ in range(FENCE_TURNS):
                with suppress(TimeoutError):
                    return access.ask_if_open(endpoint, self._terms, FENCE_TIMEOUT)
                if not access.owner_is_running(endpoint):
                    return

    def __repr__(self) -> str:
        return f"<pinwire remote window of {self.dtype}, shape {self.shape}>"


def expose(connection: Connection, arrays: object, axis: int, writable: bool) -> Window:
    exposure = Exposure(connection._source(), arrays, axis, writable)
    key = exposure.open(partial(rkey.seal, exposure.arrays, writable))
    return Window(connection, exposure, key)


def open_window(connection: Connection, key: object) -> RemoteWindow:
    terms = rkey.unseal(key)
    with suppress(TimeoutError):
        access.ask_if_open(connection._source(), terms, OPEN_TIMEOUT)
    return RemoteWindow(connection, terms)
