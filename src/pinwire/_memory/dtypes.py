"""Dtypes as text that is equal exactly when they are, and that a peer can safely read."""

from functools import lru_cache
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

# The commonest dtypes travel as 1 + their index here. The order is part of the protocol.
CODED = tuple(
    np.dtype(name)
    for name in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
)
EXTENDED: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in vars(ml_dtypes).items()
    if isinstance(kind, type) and issubclass(kind, np.generic)
}


def _describe(dtype: np.dtype[Any]) -> object:
    if dtype.names is not None and dtype.fields is not None:
        fields = [(name, dtype.fields[name]) for name in dtype.names]
        rows = [[name, _describe(field[0]), *field[1:]] for name, field in fields]
        return {"fields": rows, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), dtype.subdtype[1]]
    return dtype.name if dtype.name in EXTENDED else dtype.str


def _build(description: Any) -> np.dtype[Any]:
    if isinstance(description, str):
        return EXTENDED[description] if description in EXTENDED else np.dtype(description)
    if isinstance(description, list):
        base, shape = description
        return np.dtype((_build(base), tuple(shape)))
    rows = description["fields"]
    fields: Any = {
        "names": [row[0] for row in rows],
        "formats": [_build(row[1]) for row in rows],
        "offsets": [row[2] for row in rows],
        "titles": [row[3] if len(row) > 3 else None for row in rows],
        "itemsize": description["itemsize"],
    }
    dtype: np.dtype[Any] = np.dtype(fields)
    return dtype


@lru_cache(maxsize=256)
def to_text(dtype: np.dtype[Any]) -> bytes:
    """Raises TypeError for a dtype whose bytes would mean nothing in another process."""
    try:
        text = msgspec.json.encode(_describe(dtype))
        if from_text(text) == dtype:
            return text
    except (TypeError, ValueError):
        pass
    raise TypeError(f"an array of dtype {dtype}")


@lru_cache(maxsize=256)
def from_text(text: bytes) -> np.dtype[Any]:
    """Raises ValueError for anything but the dtype of an array of plain data."""
    try:
        dtype = _build(msgspec.json.decode(text))
    except Exception as error:  # NumPy's parser raises many kinds
        raise ValueError("not a dtype") from error
    if dtype.hasobject or dtype.subdtype is not None:
        raise ValueError("not a dtype of plain data")
    return dtype
