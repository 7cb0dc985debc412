"""Standard types that travel without pickle, as if every process had registered them."""

import datetime
import importlib
import sys
from typing import Any

import numpy as np

from pinwire._codec.values.classes import Convert, Registration
from pinwire._memory.array import dtypes


def _clock(value: datetime.time | datetime.datetime) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold]


def _date(value: datetime.date) -> list[Any]:
    return [value.year, value.month, value.day]


def _span(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


def _zone_key(zone: Any) -> str:
    if zone.key is None:
        raise ValueError("a time zone that was read from a file has no key to send")
    return str(zone.key)


def _flatten_dtype(dtype: np.dtype[Any]) -> list[Any]:
    flat = [dtypes.describe(dtype), dtypes.traits_of(dtype)]
    if _unflatten_dtype(flat) != dtype:
        raise ValueError(f"{dtype} cannot be described")
    return flat


def _unflatten_dtype(flat: Any) -> np.dtype[Any]:
    description, traits = flat
    return dtypes.build(description, iter(traits))


def _torch_dtype(name: str) -> object:
    torch = importlib.import_module("torch")
    if not isinstance(found := vars(torch).get(name), torch.dtype):
        raise ValueError(f"PyTorch has no dtype {name!r}")
    return found


def _entry(name: str, flatten: Convert, unflatten: Convert | None = None) -> Registration:
    """Makes the registration of a standard class.

    The default `unflatten` imports the class's module only when it is needed, and calls the class
    with the flattened arguments.
    """
    module, _, attribute = name.partition(".")

    def call(arguments: Any) -> object:
        if type(arguments) is not list:
            raise TypeError(f"it needs a list of arguments; got {type(arguments).__name__}")
        return getattr(importlib.import_module(module), attribute)(*arguments)

    return Registration(name, flatten, unflatten or call)


_ENTRIES = [
    _entry("builtins.set", lambda value: [list(value)]),
    _entry("builtins.frozenset", lambda value: [list(value)]),
    _entry("builtins.range", _span),
    _entry("builtins.slice", _span),
    _entry("builtins.Ellipsis", lambda _: None, lambda _: ...),
    _entry("datetime.date", _date),
    _entry("datetime.time", _clock, lambda flat: datetime.time(*flat[:-1], fold=flat[-1])),
    _entry(
        "datetime.datetime",
        lambda value: _date(value) + _clock(value),
        lambda flat: datetime.datetime(*flat[:-1], fold=flat[-1]),
    ),
    _entry("datetime.timedelta", lambda value: [value.days, value.seconds, value.microseconds]),
    _entry("datetime.timezone", lambda value: list(value.__getinitargs__())),
    _entry("zoneinfo.ZoneInfo", lambda value: [_zone_key(value)]),
    _entry("decimal.Decimal", lambda value: [str(value)]),
    _entry("uuid.UUID", lambda value: [value.hex]),
    _entry("pathlib.PosixPath", lambda value: [str(value)]),
    _entry("pathlib.PurePosixPath", lambda value: [str(value)]),
    _entry("pathlib.PureWindowsPath", lambda value: [str(value)]),
    _entry("torch.Size", lambda value: [list(value)]),
    _entry("torch.dtype", lambda value: str(value).removeprefix("torch."), _torch_dtype),
    _entry("numpy.dtype", _flatten_dtype, _unflatten_dtype),
    _entry("numpy.generic", lambda kind: kind.__name__, lambda name: dtypes.named(name).type),  # type: ignore[union-attr]
]
by_name = {entry.name: entry for entry in _ENTRIES}
_by_class: dict[type, Registration] = {type(...): by_name["builtins.Ellipsis"]}


def find(value: object) -> Registration | None:
    kind = type(value)
    if kind in _by_class:
        return _by_class[kind]
    if isinstance(value, np.dtype):
        return by_name["numpy.dtype"]
    if kind is type and issubclass(value, np.generic):  # type: ignore[arg-type]  # as np.float32
        dtype = dtypes.named(value.__name__)  # type: ignore[attr-defined]
        return by_name["numpy.generic"] if dtype is not None and dtype.type is value else None
    module = kind.__module__.partition(".")[0]
    found = by_name.get(f"{module}.{kind.__name__}")
    if found is None or getattr(sys.modules.get(module), kind.__name__, None) is not kind:
        return None
    return _by_class.setdefault(kind, found)


def add(cls: type, registration: Registration) -> None:
    """Adds one of pinwire's own classes."""
    by_name[registration.name] = _by_class[cls] = registration
