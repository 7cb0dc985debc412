"""Dtypes as text that is equal exactly when they are, and that a peer can safely read."""

import importlib
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

# The commonest dtypes travel as 1 + their index here. The order is part of the protocol.
CODED = tuple(
    np.dtype(name)
    for name in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
)


def named(name: str) -> np.dtype[Any] | None:
    """The dtype of that name in NumPy or in ml_dtypes, which takes long to import."""
    if name in np.sctypeDict:
        return np.dtype(name)
    kind = vars(importlib.import_module("ml_dtypes")).get(name)
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def is_extended(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _describe(dtype: np.dtype[Any]) -> object:
    if dtype.names is not None and dtype.fields is not None:
        fields = [(name, dtype.fields[name]) for name in dtype.names]
        rows = [[name, _describe(field[0]), *field[1:]] for name, field in fields]
        return {"fields": rows, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), dtype.subdtype[1]]
    return dtype.name if is_extended(dtype) else dtype.str


def _build(description: Any) -> np.dtype[Any]:
    if isinstance(description, str):
        found = named(description) if description.isidentifier() else None
        return np.dtype(description) if found is None else found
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
