"""The exceptions that pinwire raises. Timeouts are the built-in `TimeoutError`."""

from typing import Any as _Any

__all__ = [
    "AlreadyRegisteredError",
    "AuthError",
    "CancelledError",
    "ClosedError",
    "GroupTimeoutError",
    "LimitError",
    "MismatchError",
    "PeerClosedError",
    "PeerLostError",
    "PinwireError",
    "ProtocolError",
    "RemoteError",
    "RevokedError",
    "UnavailableError",
]


class PinwireError(Exception):
    """The base of every pinwire exception. For a group's error, `ranks` has those it concerns."""

    ranks: tuple[int, ...] = ()


class ClosedError(PinwireError):
    """The connection or listener was closed here, or belongs to another process."""


class PeerClosedError(PinwireError, EOFError, BrokenPipeError):
    """The peer closed the connection, and everything that it sent has been received."""


class PeerLostError(PinwireError, EOFError, BrokenPipeError):
    """The peer died, or abandoned the connection before it had finished."""


class GroupTimeoutError(PinwireError, TimeoutError):
    """A group did not form, or a collective did not finish, in time. `ranks` have not come."""


class MismatchError(PinwireError, ValueError):
    """The message does not fit the target, which is untouched. `value` holds the message.

    In a group, the ranks have made different calls. `ranks` differ from the commonest one.
    """

    value: _Any = None


class LimitError(PinwireError, ValueError):
    """A message or structure exceeds a documented limit."""


class AuthError(PinwireError):
    """The peer is another user, or does not hold the same `authkey`."""


class ProtocolError(PinwireError):
    """The peer sent something malformed, or speaks another version of the protocol."""


class UnavailableError(PinwireError):
    """A transport, path, device or framework that is needed cannot be used here.

    If a message arrived but a framework for its arrays is missing, `value` holds the message with
    NumPy arrays in their places. If a class in the message is not registered here, `value` has the
    instance's flattened parts in its place.
    """

    value: _Any = None


class RevokedError(PinwireError):
    """A key to a peer's memory is revoked, foreign or damaged."""


class RemoteError(PinwireError):
    """A call failed in the peer. The text holds the exception's type, text and traceback.

    `type_name` is the `__name__` of that type, or None if no handler raised it.
    """

    type_name: str | None = None


class CancelledError(PinwireError):
    """The request was withdrawn before it finished."""


class AlreadyRegisteredError(PinwireError):
    """The memory is already in the registration cache."""
