"""Handles rare values of a structure: objects that a target cannot fill, and NumPy's strings."""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pinwire._codec import key_path
from pinwire._codec.values import classes, standard
from pinwire._memory.array.frameworks import is_instance
from pinwire._util.warn import warn

_PLAIN = type(None), int, float, complex, str, bytes, np.generic


def warn_of_unfilled(target: object, message: object) -> None:
    for keys, ours in _unfilled(target, message, []):
        warn(
            f"{key_path.spell('target', keys)} is not filled: the message has its arrays inside a "
            f"pickled value, which is in the status's value. Use {classes.line_for(type(ours))} on "
            "both ends, or send and receive a dict of its arrays, such as a state_dict()"
        )
        return


def _unfilled(ours: Any, theirs: Any, keys: list[object]) -> Iterator[tuple[list[object], object]]:
    """Yields each unfilled object of a target, with its path, if the message has arrays there."""
    if registration := classes.by_class.get(type(ours)):
        if type(theirs) is type(ours):
            yield from _unfilled(registration.flatten(ours), registration.flatten(theirs), keys)
    elif type(ours) in key_path.CONTAINERS and type(theirs) in key_path.CONTAINERS:
        items = theirs if isinstance(theirs, dict) else dict(enumerate(theirs))
        for key, item in ours.items() if isinstance(ours, dict) else enumerate(ours):
            if key in items:
                yield from _unfilled(item, items[key], [*keys, key])
    elif ours is not theirs and not isinstance(ours, _PLAIN) and _holds_arrays(theirs):
        yield keys, ours


def _holds_arrays(value: object) -> bool:
    seen: set[int] = set()
    level = [value]
    while level:
        if any(isinstance(one, np.ndarray) or hasattr(type(one), "__dlpack__") for one in level):
            return True
        level = [
            one
            for one in gc.get_referents(*level)
            if id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType)
        ]
        seen.update(map(id, level))
    return False


def looks_fillable(value: object, may_pickle: bool) -> bool:
    """Returns whether a user would expect this value of a target to be filled, though it cannot be.

    If pickling is allowed, a subclass of dict, list or tuple does not count, since the message may
    have a pickled value there.
    """
    if isinstance(value, np.ndarray | bytearray) or is_instance(value, "torch", "Tensor"):
        return True
    return not may_pickle and isinstance(value, dict | list | tuple) and not standard.find(value)


def is_strings(value: object) -> bool:
    """Returns whether it is a StringDType array, whose items are pointers and travel as values."""
    return type(value) is np.ndarray and value.dtype.kind == "T"


def split_strings(array: Any) -> tuple[object, ...]:
    missing = [array.dtype.na_object] if hasattr(array.dtype, "na_object") else []
    return array.shape, array.dtype.coerce, missing, array.ravel().tolist()


def join_strings(shape: Any, coerce: Any, missing: Any, items: Any) -> object:
    settings = {"na_object": missing[0]} if missing else {}
    return np.array(items, np.dtypes.StringDType(coerce=coerce, **settings)).reshape(shape)
