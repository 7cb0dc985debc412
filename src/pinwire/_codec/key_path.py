"""Formats the path of keys to a value in a structure, for error messages."""

import json
import reprlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from pinwire._codec.values import classes
from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import LimitError, UnavailableError

CONTAINERS = dict, list, tuple, OrderedDict
_MAX_KEYS = 12
IN_KEY = object()  # ends a path when the value lies inside one of the dict's keys


class UnsendableError(Exception):
    """A value cannot be sent. `locate` makes it a TypeError that does not suggest pickling."""


class UnknownClassError(TypeError):
    """A value's class is not registered. The argument is that value."""

    def __str__(self) -> str:
        return f"a {type_name(self.args[0])}"


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def plain_key(key: object) -> object:
    """Normalises keys that a dict treats as equal, such as 1, 1.0 and np.int64(1)."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return int(key) if isinstance(key, bool) or (type(key) is float and key.is_integer()) else key


def key_text(key: object) -> str:
    """Spells a key much as `ascii` does, but integers in hex, since `ascii` refuses huge ones."""
    if type(key) is tuple:
        return f"({','.join(map(key_text, key))})"
    if type(key) is frozenset:  # sorted, since a set's order differs between processes
        return f"{{{','.join(sorted(key_text(plain_key(item)) for item in key))}}}"
    return hex(key) if type(key) is int else ascii(key)


def _show(key: object) -> str:
    if isinstance(key, str):
        return json.dumps(key[:200], ensure_ascii=not key.isprintable())
    try:
        if type(key) is int:
            repr(key)  # since Python 3.14, reprlib hides this failure and shows an address
        return reprlib.repr(key)
    except ValueError as error:  # an integer has too many digits for repr
        reraise_interrupt(error)
        return key_text(key)[:30] + "..."


def spell(root: str, keys: Sequence[object]) -> str:
    """Returns the expression that reaches a value, such as `obj["batch"][3]`."""
    if keys and keys[-1] is IN_KEY:
        return f"a key of {spell(root, keys[:-1])}"
    steps = "".join(f"[{_show(key)}]" for key in keys[:_MAX_KEYS])
    return root + steps + "..." * (len(keys) > _MAX_KEYS)


def locate(error: Exception, root: str, keys: Sequence[object]) -> Exception:
    """Returns the error to raise for one that a walk met, with the value's path added."""
    where = spell(root, keys)
    if type(error) in (LimitError, UnavailableError):
        return type(error)(f"{error}, at {where}")
    action = "receive into" if root == "target" else "send"
    if type(error) is UnsendableError:
        return TypeError(f"cannot {action} {where}: it is {error}")
    if type(error) is UnknownClassError:
        kind = type(error.args[0])
        cure = f"Call {classes.line_for(kind)} on both ends"
        if root != "target":
            cure = "Convert it" if kind.__module__ == "builtins" else f"{cure}, or convert it"
            cure += ", or set allow_pickle=True on both ends"
        return TypeError(f"cannot {action} {where}: it is {error}. {cure}")
    if type(error) in (TypeError, ValueError) and root == "target":
        return type(error)(f"cannot receive into {where}: it is {error}")
    if type(error) is TypeError:
        return TypeError(
            f"cannot send {where}: it is {error}. Convert it, or set allow_pickle=True on both ends"
        )
    if type(error) is ValueError:
        return ValueError(f"cannot send {where}: it is {error}")
    error.add_note(f"at {where}")
    return error
