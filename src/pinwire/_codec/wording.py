"""Puts places in a structure into words, for error messages."""

import json
import reprlib
from collections.abc import Sequence

import numpy as np

from pinwire.errors import LimitError, UnavailableError

_MOST_KEYS = 12


class UnpicklableError(Exception):
    """Becomes a TypeError, without the advice to allow pickling."""


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def plain_key(key: object) -> object:
    """One spelling for keys that a dict takes to be the same, such as 1, 1.0 and np.int64(1)."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return int(key) if isinstance(key, bool) or (type(key) is float and key.is_integer()) else key


def spell(root: str, keys: Sequence[object]) -> str:
    """As in `obj["batch"][3]`."""
    steps = [
        json.dumps(key[:200], ensure_ascii=not key.isprintable())
        if isinstance(key, str)
        else reprlib.repr(key)
        for key in keys[:_MOST_KEYS]
    ]
    return root + "".join(f"[{step}]" for step in steps) + "..." * (len(keys) > _MOST_KEYS)


def locate(error: Exception, root: str, keys: Sequence[object]) -> Exception:
    """The error that a walk met, now saying where."""
    place = spell(root, keys)
    if type(error) in (LimitError, UnavailableError):
        return type(error)(f"{error}, at {place}")
    if type(error) is UnpicklableError:
        return TypeError(f"cannot send {place}: it is {error}")
    if type(error) in (TypeError, ValueError) and root == "target":
        return type(error)(f"cannot receive into {place}: it is {error}")
    if type(error) is TypeError:
        return TypeError(
            f"cannot send {place}: it is {error}. Convert it, or set allow_pickle=True on both ends"
        )
    error.add_note(f"at {place}")
    return error
