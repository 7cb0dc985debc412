"""Handles the gaps between the fields of a structured dtype.

Gaps are not always padding: in a view such as `table[["x", "y"]]` they hold the other fields.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def may_be_foreign(value: object) -> bool:
    """Whether the array has gaps that may hold other data, and not just its own padding."""
    if not isinstance(value, np.ndarray | memoryview):
        return False
    array = np.asarray(value)
    if not _has_gaps(array.dtype):
        return False
    *_, owner = array, *_bases(array)
    return not (owner.flags.owndata and owner.dtype == array.dtype)


def hides_fields(value: object, as_target: bool) -> bool:
    """Whether the array's gaps are known to hold other fields of its base array.

    For a source, this counts only if the base array holds pointers to Python objects.
    """
    if not isinstance(value, np.ndarray) or value.dtype.names is None:
        return False
    others = [
        base.dtype for base in _bases(value) if base.dtype.names and base.dtype != value.dtype
    ]
    return any(as_target or other.hasobject for other in others) and _has_gaps(value.dtype)


def without_gaps(array: Array) -> Array:
    """A copy with zeros in the gaps."""
    copy = np.zeros(array.shape, array.dtype)
    for target, source in zip(_fields(copy), _fields(array), strict=True):
        target[...] = source
    return copy


def assign(value: object, data: bytes, check: bool) -> bool:
    """Copies `data` into the array's fields, and leaves the gaps untouched.

    With `check`, it writes nothing, and returns whether the fields already hold `data`.
    """
    array = np.asarray(value)
    items = np.frombuffer(data, array.dtype)
    if items.size < array.size:
        array = array[: items.size]
    for target, source in zip(_fields(array), _fields(items.reshape(array.shape)), strict=True):
        if not check:
            target[...] = source
        elif target.tobytes() != source.tobytes():
            return False
    return True


def _fields(array: Array) -> Iterator[Array]:
    if array.dtype.names is None:
        yield array
    for name in array.dtype.names or ():
        yield from _fields(array[name])


def _has_gaps(dtype: np.dtype[Any]) -> bool:
    if dtype.base.fields is None:
        return False
    reached = 0
    for part, offset, *_ in sorted(dtype.base.fields.values(), key=lambda field: field[1]):
        if offset > reached or _has_gaps(part):
            return True
        reached = max(reached, offset + part.itemsize)
    return reached < dtype.base.itemsize


def _bases(array: Array) -> Iterator[Array]:
    base = array.base
    while isinstance(base, np.ndarray | memoryview):
        if isinstance(base, np.ndarray):
            yield base
        base = base.base if isinstance(base, np.ndarray) else base.obj
