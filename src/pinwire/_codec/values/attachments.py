"""The one kind of value that travels as descriptors: an unused end of a pair.

That class belongs to a higher layer, which installs its conversions here.
"""

from collections.abc import Callable
from typing import Any, Protocol

from pinwire._codec.key_path import UnsendableError


class Attachment(Protocol):
    """A value on its way. It owns its descriptors, and closes them when it is dropped."""

    descriptors: list[int]
    state: list[Any]
    is_sent: bool  # set once the peer is sure to get the message


class DescriptorLimitError(OSError):
    """A received value could not get its descriptors, so its message stays queued."""


kind: type | None = None
_export: Callable[[Any, bool], Attachment]
# Takes the state, descriptors that it must duplicate, and whether the connection allows pickle.
rebuild: Callable[[Any, list[int], bool], object]


def install(
    cls: type,
    to_attachment: Callable[[Any, bool], Attachment],
    to_value: Callable[[Any, list[int], bool], object],
) -> None:
    global kind, _export, rebuild
    kind, _export, rebuild = cls, to_attachment, to_value


def export(value: object, may_attach: bool, may_pickle: bool) -> Attachment:
    if not may_attach:
        raise UnsendableError("a connection, which can travel only over shared memory")
    return _export(value, may_pickle)
