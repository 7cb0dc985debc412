"""Moves arrays and tensors between processes: the right bytes, fast, or an exception."""

import importlib as _importlib
import typing as _typing

from pinwire._api.connect import connect, pair
from pinwire._api.connection import Connection
from pinwire._api.listener import Listener, listen
from pinwire._api.message import Message
from pinwire._api.ops.status import Status
from pinwire._api.pool import Pool, empty
from pinwire._api.request import Request, wait_all
from pinwire._api.rma.windows import RemoteWindow, Window
from pinwire._api.wait import wait
from pinwire._codec.values.classes import register
from pinwire._memory.device.tensor import Tensor
from pinwire.errors import (
    AlreadyRegisteredError,
    AuthError,
    CancelledError,
    ClosedError,
    GroupTimeoutError,
    LimitError,
    MismatchError,
    PeerClosedError,
    PeerLostError,
    PinwireError,
    ProtocolError,
    RemoteError,
    RevokedError,
    UnavailableError,
)

if _typing.TYPE_CHECKING:
    from pinwire import aio, memory
    from pinwire._api.group.group import Group, group

__version__ = "0.1.0"

__all__ = [
    "AlreadyRegisteredError",
    "AuthError",
    "CancelledError",
    "ClosedError",
    "Connection",
    "Group",
    "GroupTimeoutError",
    "LimitError",
    "Listener",
    "Message",
    "MismatchError",
    "PeerClosedError",
    "PeerLostError",
    "PinwireError",
    "Pool",
    "ProtocolError",
    "RemoteError",
    "RemoteWindow",
    "Request",
    "RevokedError",
    "Status",
    "Tensor",
    "UnavailableError",
    "Window",
    "aio",
    "connect",
    "empty",
    "group",
    "listen",
    "memory",
    "pair",
    "register",
    "wait",
    "wait_all",
]

if not _typing.TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> object:
        """Imports groups, `aio` and `memory` on first use, since many programs need none."""
        if name in ("aio", "memory"):
            return _importlib.import_module(f"pinwire.{name}")
        if name in ("group", "Group"):
            return getattr(_importlib.import_module("pinwire._api.group.group"), name)
        raise AttributeError(f"module 'pinwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
