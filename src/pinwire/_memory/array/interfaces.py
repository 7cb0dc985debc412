"""What another library says of a device array, before the driver has been asked.

A TypeError's or a ValueError's text says what the value is, as a noun.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pinwire._util.interrupts import reraise_interrupt

EVERY_STREAM = None
NO_STREAM = -1


class Description(NamedTuple):
    kind: str  # of device
    number: int  # of the device; it counts only for an empty array, which has no address
    owner: object  # keeps the memory alive
    address: int
    shape: Sequence[int]
    strides: Sequence[int] | None  # in bytes, or None for C order
    dtype: np.dtype[Any]
    writable: bool
    stream: int | None


def from_cuda_interface(array: Any) -> Description:
    """By the CUDA array interface, which names a stream only from version 3 on."""
    try:
        fields = dict(array.__cuda_array_interface__)
        address, read_only = fields["data"]
        address, *shape = map(operator.index, (address, *fields["shape"]))
        strides = fields.get("strides")
        strides = None if strides is None else [operator.index(step) for step in strides]
        named = [field for field in fields.get("descr") or () if field[0]]
        dtype = np.dtype(fields["descr"] if named else fields["typestr"])
        stream = fields.get("stream") if fields["version"] >= 3 else EVERY_STREAM
        stream = None if stream is None else operator.index(stream)
    except (KeyError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise TypeError(f"an object with a faulty __cuda_array_interface__ ({error!r})") from None
    if fields.get("mask") is not None:
        raise TypeError("a masked CUDA array")
    if stream is not None and not 0 < stream < 2**64:
        raise TypeError(f"a CUDA array on the stream {stream}, which its interface forbids")
    if strides is not None and len(strides) != len(shape):
        raise ValueError(f"an array with the shape {tuple(shape)} and the strides {tuple(strides)}")
    if stream is None and fields["version"] >= 3:
        stream = NO_STREAM
    return Description("cuda", 0, array, address, shape, strides, dtype, not read_only, stream)
