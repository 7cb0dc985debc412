"""Encodes dtypes as text that a peer can parse safely.

Two dtypes have the same first line exactly when they are equal. An optional second line holds the
traits that NumPy's equality ignores: metadata, `align=True` and `np.record`.
"""

import ast
import importlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from pinwire._util import lazy
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire._util.warn import warn

# The commonest dtypes travel as 1 + their index here. The order is part of the protocol.
CODED = tuple(
    np.dtype(name)
    for name in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
)
# What `to_text` gives for them, known without importing msgspec.
CODED_TEXTS = tuple(f'"{dtype.str}"'.encode() for dtype in CODED)
_MAX_TRAITS = 1 << 20

Traits = tuple[bool, bool, dict[Any, Any]]  # is aligned, is a record, metadata
_texts: dict[int, tuple[bytes, list[tuple[np.dtype[Any], object]]]] = {}


def named(name: str) -> np.dtype[Any] | None:
    """Looks up a dtype by name: in NumPy first, since ml_dtypes is slow to import."""
    if name in np.sctypeDict:
        return np.dtype(name)
    if name[1:].isdigit():  # one of NumPy's codes, such as f4
        return None
    kind = vars(importlib.import_module("ml_dtypes")).get(name)
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def is_extended(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def parts_of(dtype: np.dtype[Any]) -> Iterator[np.dtype[Any]]:
    """Yields the dtypes nested in `dtype`, and then `dtype` itself."""
    if dtype.subdtype is not None:
        yield from parts_of(dtype.subdtype[0])
    for name in dtype.names or ():
        yield from parts_of(dtype[name])
    yield dtype


def describe(dtype: np.dtype[Any]) -> object:
    if dtype.names is not None and dtype.fields is not None:
        fields = [(name, dtype.fields[name]) for name in dtype.names]
        rows = [[name, describe(field[0]), *field[1:]] for name, field in fields]
        return {"fields": rows, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return [describe(dtype.subdtype[0]), dtype.subdtype[1]]
    return dtype.name if is_extended(dtype) else "T" if dtype.kind == "T" else dtype.str


def traits_of(dtype: np.dtype[Any]) -> list[Traits]:
    """Returns the traits that NumPy's equality ignores, for each dtype in `parts_of(dtype)`."""
    return [
        (part.isalignedstruct, part.type is np.record, dict(part.metadata or {}))
        for part in parts_of(dtype)
    ]


def build(description: Any, traits: Iterator[Traits]) -> np.dtype[Any]:
    spec: Any
    if isinstance(description, str):
        found = named(description) if len(description) > 1 and description.isidentifier() else None
        spec = description if found is None else found
    elif isinstance(description, list):
        base, shape = description
        spec = build(base, traits), tuple(shape)
    else:
        rows = description["fields"]
        spec = {
            "names": [row[0] for row in rows],
            "formats": [build(row[1], traits) for row in rows],
            "offsets": [row[2] for row in rows],
            "titles": [row[3] if len(row) > 3 else None for row in rows],
            "itemsize": description["itemsize"],
        }
    is_aligned, is_record, metadata = next(traits, (False, False, {}))
    dtype: np.dtype[Any] = np.dtype(spec, align=is_aligned)
    if is_record:
        dtype = np.dtype((np.record, dtype))
    return np.dtype(dtype, metadata=metadata) if metadata else dtype


def is_literal(value: object) -> bool:
    """Whether the value is a Python literal that is short enough to send as dtype metadata."""
    text = ascii(value)
    with suppress(ValueError, SyntaxError, RecursionError):
        return len(text) <= _MAX_TRAITS and bool(ast.literal_eval(text) == value)
    return False


def to_text(dtype: np.dtype[Any]) -> bytes:
    """Encodes a dtype. Raises TypeError if its items would mean nothing in another process.

    The cache is keyed by identity, since equal dtypes can differ in their traits. A hit also checks
    the field names, since they can be changed in place.
    """
    known = _texts.get(id(dtype))
    if known is not None:
        for part, names in known[1]:
            if part.names is not names:
                break
        else:
            return known[0]
    text = _write(dtype)
    if len(_texts) == 256:
        _texts.clear()
    _texts[id(dtype)] = text, [(part, part.names) for part in parts_of(dtype)]
    return text


def _write(dtype: np.dtype[Any]) -> bytes:
    traits = traits_of(dtype)
    if any(metadata for _, _, metadata in traits) and not is_literal(traits):
        warn(f"the metadata of the dtype {dtype} is not sent, since it is not made of literals")
        traits = [(is_aligned, is_record, {}) for is_aligned, is_record, _ in traits]
    json = lazy.load("msgspec").json
    with suppress(TypeError, ValueError):
        text: bytes = json.encode(describe(dtype))
        if any(map(any, traits)):
            text += b"\n" + ascii(traits).encode()
        if _read(text) == dtype:
            return text
    raise TypeError(f"an array of dtype {dtype}")


def from_text(text: bytes) -> np.dtype[Any]:
    """Decodes a dtype. Raises ValueError unless the text describes a dtype of plain data.

    A dtype with fields or metadata is mutable, so each call returns a new copy of it.
    """
    if b": " in text.partition(b"\n")[2]:  # only a metadata dict contains ": "
        return _read.__wrapped__(text)
    dtype = _read(text)
    return dtype if dtype.names is None else dtype.newbyteorder("|")


@lru_cache(maxsize=256)
def _read(text: bytes) -> np.dtype[Any]:
    description, _, traits = text.partition(b"\n")
    json = lazy.load("msgspec").json
    try:
        found = ast.literal_eval(traits[:_MAX_TRAITS].decode()) if traits else []
        dtype = build(json.decode(description), iter(found))
    except Exception as error:  # NumPy's parser raises many kinds
        reraise_interrupt(error)
        raise ValueError("not a dtype") from error
    if dtype.hasobject or dtype.subdtype is not None:
        raise ValueError("not a dtype of plain data")
    return dtype
