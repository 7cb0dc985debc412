"""A window's key: its terms and a random nonce in MessagePack, and then their digest.

The owner keeps the digest, and serves only requests that quote it. So a key that was changed in any
way, or that belongs to another connection, opens nothing.
"""

import hashlib
import os
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from pinwire._api.rma.arrays import Arrays
from pinwire._memory.array import dtypes
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import RevokedError

_SECRET_SIZE = 16
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Length = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_decode = msgspec.msgpack.Decoder(
    tuple[bytes, _Count, tuple[_Length, ...], bytes, _Count, _Count, bool, bool]
).decode


class WindowTerms(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int
    pools: int
    is_list: bool
    writable: bool
    secret: bytes


def _digest(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=_SECRET_SIZE, person=b"pinwire window 1").digest()


def seal(arrays: Arrays, writable: bool, slot: int) -> bytes:
    array_header = (
        arrays.shape,
        dtypes.to_text(arrays.dtype),
        arrays.axis,
        len(arrays),
        arrays.is_list,
    )
    body = msgspec.msgpack.encode((os.urandom(16), slot, *array_header, writable))
    return body + _digest(body)


def unseal(key: object) -> WindowTerms:
    if not isinstance(key, bytes | bytearray | memoryview):
        raise TypeError(f"a window's key is bytes; got {type(key).__name__}")
    body, secret = bytes(key[:-_SECRET_SIZE]), bytes(key[-_SECRET_SIZE:])
    try:
        if _digest(body) == secret:
            _, slot, shape, text, axis, pools, is_list, writable = _decode(body)
            if axis < len(shape):
                dtype = dtypes.from_text(text)
                return WindowTerms(slot, shape, dtype, axis, pools, is_list, writable, secret)
    except (ValueError, msgspec.DecodeError) as error:
        reraise_interrupt(error)
        pass
    raise RevokedError(f"these {len(key)} bytes are no window's key, or a damaged one")
