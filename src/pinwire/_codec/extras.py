"""The rare values of a structure: pickled objects, and NumPy's strings of varying length."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pinwire._memory.frameworks import is_instance


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, add_array: Callable[[object], int]) -> None:
        super().__init__(file, protocol=5)
        self._add_array = add_array

    def persistent_id(self, value: Any) -> int | None:
        # A parameter pickles itself, and so stays one; its data then comes through here.
        tensor = is_instance(value, "torch", "Tensor") and type(value).__name__ == "Tensor"
        if not (tensor or type(value) is np.ndarray or is_instance(value, "jax", "Array")):
            return None
        try:
            entry = self._add_array(value)
        except TypeError:
            return None
        return entry if entry >= 0 else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def persistent_load(self, entry: int) -> object:
        return self._arrays[entry]


def dump(value: object, add_array: Callable[[object], int]) -> bytes:
    """Pickles `value` without its arrays, which `add_array` takes and numbers."""
    file = io.BytesIO()
    _Pickler(file, add_array).dump(value)
    return file.getvalue()


def load(data: bytes, arrays: Sequence[object]) -> object:
    return _Unpickler(data, arrays).load()


def looks_fillable(value: object, may_pickle: bool) -> bool:
    """For a value of a target that cannot be filled: whether its owner would expect it to be.

    A container of another type may stand where the message has a pickled one.
    """
    if isinstance(value, np.ndarray | bytearray) or is_instance(value, "torch", "Tensor"):
        return True
    return not may_pickle and isinstance(value, dict | list | tuple)


def is_strings(value: object) -> bool:
    """Such an array holds pointers, so its text has to travel as values."""
    return type(value) is np.ndarray and value.dtype.kind == "T"


def split_strings(array: Any) -> tuple[object, ...]:
    missing = [array.dtype.na_object] if hasattr(array.dtype, "na_object") else []
    return array.shape, array.dtype.coerce, missing, array.ravel().tolist()


def join_strings(shape: Any, coerce: Any, missing: Any, items: Any) -> object:
    settings = {"na_object": missing[0]} if missing else {}
    return np.array(items, np.dtypes.StringDType(coerce=coerce, **settings)).reshape(shape)
