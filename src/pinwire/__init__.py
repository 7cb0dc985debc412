"""Moves arrays and tensors between processes: the right bytes, fast, or an exception."""

import typing as _typing

from pinwire._util import finder as _finder  # noqa: F401

# isort: split
from pinwire._api.connection import Connection
from pinwire._api.message import Message
from pinwire._api.ops.status import Status
from pinwire._api.pair import pair
from pinwire._api.pool import Pool, empty
from pinwire._api.request import Request, wait_all
from pinwire._api.transfer import Transfer, start_all
from pinwire._api.wait import wait
from pinwire._codec.values.classes import register
from pinwire._memory.device.tensor import Tensor
from pinwire._util import lazy as _lazy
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
    from pinwire._api.connect import connect
    from pinwire._api.group.group import Group, group
    from pinwire._api.listener import Listener, listen
    from pinwire._api.rma.windows import RemoteWindow, Window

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
    "Transfer",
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
    "start_all",
    "wait",
    "wait_all",
]

# The names that are imported on first use, and their modules.
_LAZY = {
    "Group": "pinwire._api.group.group",
    "Listener": "pinwire._api.listener",
    "RemoteWindow": "pinwire._api.rma.windows",
    "Window": "pinwire._api.rma.windows",
    "connect": "pinwire._api.connect",
    "group": "pinwire._api.group.group",
    "listen": "pinwire._api.listener",
}
_lazy.make_forks_wait()

if not _typing.TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> object:
        if name in ("aio", "memory"):
            return _lazy.load(f"pinwire.{name}")
        if name in _LAZY:
            return globals().setdefault(name, getattr(_lazy.load(_LAZY[name]), name))
        raise AttributeError(f"module 'pinwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
