"""Puts places in a structure into words, for error messages."""

import json
import reprlib
from collections.abc import Sequence

import numpy as np

from pinwire.errors import LimitError, UnavailableError

_MOST_KEYS = 12
IN_KEY = object()  # ends a row of keys, for what lies in one of that dict's own keys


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


def key_text(key: object) -> str:
    """Like `ascii`, which refuses a long integer."""
    if type(key) is tuple:
        return f"({','.join(map(key_text, key))})"
    return hex(key) if type(key) is int else ascii(key)


def _show(key: object) -> str:
    if isinstance(key, str):
        return json.dumps(key[:200], ensure_ascii=not key.isprintable())
    try:
        return reprlib.repr(key)
    except ValueError:  # a long integer
        return key_text(key)[:30] + "..."


def spell(root: str, keys: Sequence[object]) -> str:
    """As in `obj["batch"][3]`."""
    if keys and keys[-1] is IN_KEY:
        return f"a key of {spell(root, keys[:-1])}"
    steps = "".join(f"[{_show(key)}]" for key in keys[:_MOST_KEYS])
    return root + steps + "..." * (len(keys) > _MOST_KEYS)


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
    if type(error) is ValueError:
        return ValueError(f"cannot send {place}: it is {error}")
    error.add_note(f"at {place}")
    return error
