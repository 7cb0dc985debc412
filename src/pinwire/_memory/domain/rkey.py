"""A region's description as bytes, with a checksum."""

import struct
import zlib
from typing import NamedTuple

from pinwire._devices.names import KINDS, Device
from pinwire.errors import RevokedError

_MAGIC = b"pwr1"
_BODY = struct.Struct("<4sIQQQ")
KEY_SIZE = _BODY.size + 4


class Key(NamedTuple):
    """Where a region lies, in the process that registered it."""

    address: int
    device_address: int
    length: int


def pack(key: Key, device: Device) -> bytes:
    body = _BODY.pack(_MAGIC, KINDS.index(device.kind), *key)
    return body + _checksum(body)


def unpack(data: bytes | bytearray | memoryview, device: Device) -> Key:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"a packed key is bytes; got {type(data).__name__}") from None
    if view.nbytes != KEY_SIZE:
        raise RevokedError(f"damaged key: it has {view.nbytes} bytes, and not {KEY_SIZE}")
    packed = view.tobytes()
    body = packed[: _BODY.size]
    magic, kind, *fields = _BODY.unpack(body)
    if magic != _MAGIC or packed[_BODY.size :] != _checksum(body):
        raise RevokedError("damaged key: its bytes are not those that pack_key() gave")
    key = Key(*fields)
    if kind >= len(KINDS) or max(key.address, key.device_address) + key.length >= 2**64:
        raise RevokedError("damaged key: it describes no possible region")
    if KINDS[kind] != device.kind:
        raise RevokedError(f"foreign key: it is for a {KINDS[kind]} domain, not for {device}")
    return key


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
