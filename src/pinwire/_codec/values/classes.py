"""`register`, which lets a user's class travel as a name and a flattened value."""

import dataclasses
import enum
import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

_Class = TypeVar("_Class", bound=type)
Convert = Callable[[Any], Any]

_OTHERS = "__dict__"  # the key for a dataclass's attributes that are not fields
_NATIVE = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray),
    *(list, tuple, dict, OrderedDict, np.ndarray),
)


class Registration(NamedTuple):
    name: str
    flatten: Convert
    unflatten: Convert
    # For a dataclass that keeps its fields in `__dict__`: the class and the fields' names. With
    # them the compiled walk converts the usual instance without calling either function.
    plain: tuple[type, frozenset[str]] | None = None


by_class: dict[type, Registration] = {}
by_name: dict[str, Registration] = {}
_owners: dict[str, str] = {}


@overload
def register(
    cls: _Class,
    flatten: Convert | None = None,
    unflatten: Convert | None = None,
    *,
    name: str | None = None,
) -> _Class: ...


@overload
def register(
    *, flatten: Convert | None = None, unflatten: Convert | None = None, name: str | None = None
) -> Callable[[_Class], _Class]: ...


def register(
    cls: Any = None,
    flatten: Convert | None = None,
    unflatten: Convert | None = None,
    *,
    name: str | None = None,
) -> Any:
    """Lets instances of `cls` be sent without pickle. Call it on both ends, or decorate the class.

    A dataclass, named tuple or enum needs nothing more. For any other class, `flatten(obj)` returns
    a value that can be sent, with the object's own arrays in it, and `unflatten(value)` makes the
    object again. Only `name` travels, which defaults to `cls.__qualname__`. Returns `cls`.
    """
    if cls is None:
        return functools.partial(register, flatten=flatten, unflatten=unflatten, name=name)
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class; got an instance of {type(cls).__name__}")
    if cls in _NATIVE:
        raise ValueError(f"{cls.__name__} is sent as it is, and cannot be registered")
    plain = None
    if flatten is None and unflatten is None:
        flatten, unflatten, plain = _conversions(cls)
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError(
            f"to register {cls.__qualname__}, give both flatten and unflatten functions"
        )
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a str; got {type(name).__name__}")
    name = cls.__qualname__ if name is None else str.__str__(name)
    if not name or not name.isprintable():
        raise ValueError(f"name must be printable text that is not empty; got {name!r}")
    # A class that is defined again, as in a notebook, replaces its earlier definition.
    owner = f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"
    if _owners.setdefault(name, owner) != owner:
        raise ValueError(
            f"cannot register {owner} as {name!r}: {_owners[name]} has it; pass another name="
        )
    by_class[cls] = by_name[name] = Registration(name, flatten, unflatten, plain)
    return cls


def line_for(cls: type) -> str:
    """Returns the text of the call that would register the class, for error messages."""
    arguments = "" if _has_conversions(cls) else ", flatten, unflatten"
    return f"pinwire.register({cls.__qualname__.rpartition('<locals>.')[2]}{arguments})"


def _has_conversions(cls: type) -> bool:
    # A subclass of a builtin such as dict holds more than its fields.
    if dataclasses.is_dataclass(cls):
        return all(base.__module__ != "builtins" for base in cls.__mro__[:-1])
    return issubclass(cls, enum.Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _member_name(member: enum.Enum) -> str:
    if member._name_ not in type(member).__members__:
        raise ValueError(f"the value {member._value_!r} is no named member of its enum")
    return member._name_


def _conversions(cls: Any) -> tuple[Convert, Convert, tuple[type, frozenset[str]] | None]:
    if issubclass(cls, enum.Flag):  # a combination of flags has no name
        return operator.attrgetter("_value_"), lambda value: cls(operator.index(value)), None
    if issubclass(cls, enum.Enum):
        return _member_name, cls.__members__.__getitem__, None
    if not _has_conversions(cls):
        raise TypeError(
            f"{cls.__qualname__} is no plain dataclass, named tuple or enum; use {line_for(cls)}"
        )
    if issubclass(cls, tuple):
        record = _Record(cls, cls._fields)
    else:
        record = _Record(cls, tuple(field.name for field in dataclasses.fields(cls)))
    return record.flatten, record.unflatten, record.plain


class _Record:
    """Converts a dataclass or named tuple to a dict of its fields, and back.

    As with pickle, `__init__` does not run again.
    """

    def __init__(self, cls: Any, fields: tuple[str, ...]) -> None:
        self._class, self._fields, self._field_set = cls, fields, frozenset(fields)
        self._is_tuple = issubclass(cls, tuple)
        is_plain = bool(cls.__dictoffset__) and not any(
            inspect.isdatadescriptor(inspect.getattr_static(cls, name, None)) for name in fields
        )
        self._slots = [
            name
            for base in cls.__mro__
            for name, member in vars(base).items()
            if inspect.ismemberdescriptor(member) and name not in fields and name[:2] != "__"
        ]
        is_plain &= not (self._is_tuple or self._slots)
        self.plain = (cls, self._field_set) if is_plain else None

    def flatten(self, value: Any) -> dict[str, Any]:
        state = {name: getattr(value, name) for name in self._fields}
        attributes = getattr(value, "__dict__", {})
        others = {name: getattr(value, name) for name in self._slots if hasattr(value, name)}
        for name in attributes:
            if self._is_other(name):
                others[name] = attributes[name]
            elif not (name in self._field_set or self._is_cache(name)):
                raise ValueError(f"its attribute {name!r} hides a method or property of its class")
        if others:
            state[_OTHERS] = others
        return state

    def unflatten(self, state: Any) -> object:
        if type(state) is not dict:
            raise TypeError(f"it needs a dict of fields; got {type(state).__name__}")
        others = state.get(_OTHERS, {})
        if state.keys() - {_OTHERS} != self._field_set or not all(map(self._is_other, others)):
            sent = [*(name for name in state if name != _OTHERS), *others]
            raise ValueError(f"its fields here are {list(self._fields)}; got {sent!r:.300}")
        if self._is_tuple:
            value = tuple.__new__(self._class, [state[name] for name in self._fields])
        else:
            value = object.__new__(self._class)
            for name in self._fields:
                object.__setattr__(value, name, state[name])
        for name, other in others.items():
            object.__setattr__(value, name, other)
        return value

    def _is_cache(self, name: str) -> bool:
        """Whether it is left behind: a cached property, or Python's own, like `__orig_class__`."""
        member = inspect.getattr_static(self._class, name, None)
        return name.startswith("__") or isinstance(member, functools.cached_property)

    def _is_other(self, name: object) -> bool:
        """Returns whether `name` can be an extra attribute, such as `__post_init__` may set.

        A name that would hide a method or another descriptor of the class is refused.
        """
        if not isinstance(name, str) or name.startswith("__") or name in self._field_set:
            return False
        member = inspect.getattr_static(self._class, name, None)
        return name in self._slots or not hasattr(member, "__get__")
