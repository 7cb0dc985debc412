"""Describes a device array as its library reports it, before the driver has been asked.

The text of a TypeError or a ValueError is a noun phrase, such as "a masked CUDA array", which the
caller puts into its own message.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pinwire._util.interrupts import reraise_interrupt

EVERY_STREAM = None
NO_STREAM = -1


class Description(NamedTuple):
    kind: str  # the kind of device, such as "cuda"
    number: int  # the device's number, used only for an empty array, which has no address
    owner: object  # keeps the memory alive
    address: int
    shape: Sequence[int]
    strides: Sequence[int] | None  # in bytes, or None for C order
    dtype: np.dtype[Any]
    writable: bool
    stream: int | None


def from_cuda_interface(array: Any) -> Description:
    """Reads `__cuda_array_interface__`, which names a stream only from version 3 on."""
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
