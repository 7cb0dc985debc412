"""Every option, declared once: its type, default and help, as a keyword and as a variable."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import warnings
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from pinwire._faults import SITES, Fault, parse_faults

PREFIX = "PINWIRE_"
_YES = ("yes", "on", "true", "1")
_NO = ("no", "off", "false", "0")
_SIZE = re.compile(r"(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(b?)")
_LARGEST_SIZE = 2**60


class Kind(NamedTuple):
    """A type of value: how to read one, and how to describe the good ones."""

    parse: Callable[[Any], Any]
    good: str


def _word(value: object) -> str:
    if not isinstance(value, str | numbers.Real) and type(value).__name__ not in ("bool", "bool_"):
        raise TypeError
    return str(value).strip().lower()


def _choice(*names: str, yes: str = "", no: str = "") -> Kind:
    """One of `names`. The words of a switch stand for the names `yes` and `no`."""

    def parse(value: object) -> str:
        word = _word(value)
        word = yes if word in _YES else no if word in _NO else word
        if word not in names:
            raise ValueError
        return word

    return Kind(parse, "one of " + ", ".join(names))


def _switch(value: object) -> bool:
    word = _word(value)
    if word not in _YES + _NO:
        raise ValueError
    return word in _YES


def _size(value: object) -> int:
    match = _SIZE.fullmatch(_word(value))
    if not match:
        raise ValueError
    digits, exponent, prefix, binary, byte = match.groups()
    size = Fraction(digits + (exponent or ""))
    if prefix:
        size *= (1000 if byte and not binary else 1024) ** ("kmgt".index(prefix) + 1)
    elif size.denominator != 1:
        raise ValueError
    if size > _LARGEST_SIZE:
        raise ValueError
    return int(size)


def _seconds(value: object) -> float:
    seconds = float(_word(value))
    if not 0 <= seconds < math.inf:
        raise ValueError
    return seconds


def _spin(value: object) -> float | None:
    return None if _word(value) in ("measured", "auto") else _seconds(value)


def _name(value: object) -> str | None:
    word = _word(value)
    return None if word in ("", "none") else word


def _key(value: object) -> bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError
    key = os.fsencode(value) if isinstance(value, str) else bytes(value)
    if not key:
        raise ValueError
    return key


SWITCH = Kind(_switch, "yes/no, on/off, true/false or 1/0")
SIZE = Kind(_size, "a size in bytes such as 65536, 64k, 64KiB or 1.5 MB")
SECONDS = Kind(_seconds, "a number of seconds, 0 or more")
SPIN = Kind(_spin, SECONDS.good + ", or measured")
KEY = Kind(_key, "a str or bytes that is not empty")
FAULTS = Kind(
    parse_faults,
    "site=num:denom[:seed], comma separated, with num at most denom and a site among "
    + ", ".join(SITES),
)


def _option(kind: Kind, default: str | None, help: str, secret: bool = False) -> Any:
    return dataclasses.field(
        default_factory=lambda: None if default is None else kind.parse(default),
        repr=not secret,
        metadata={"kind": kind, "default": default or "none", "help": help},
    )


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings of one end of a connection."""

    transport: str = _option(
        _choice("auto", "shm", "fabric", "socket"), "auto", "Forces one transport"
    )
    provider: str | None = _option(
        Kind(_name, "a name"), None, "The libfabric provider of the fabric transport"
    )
    cma: str = _option(
        _choice("auto", "get", "put", "off", yes="auto", no="off"),
        "auto",
        "How large messages use cross-memory attach",
    )
    eager_limit: int = _option(SIZE, "64 KiB", "Largest message sent without a rendezvous")
    cache: str = _option(
        _choice("yes", "no", "try", yes="yes", no="no"),
        "try",
        "Whether memory registrations are cached",
    )
    gdrcopy: bool = _option(SWITCH, "no", "Copy a few bytes to CUDA memory through GDRCopy")
    strict: bool = _option(SWITCH, "no", "Raise where a path that was asked for would fall back")
    spin: float | None = _option(SPIN, "measured", "Longest busy wait before sleeping, in seconds")
    peer_timeout: float = _option(SECONDS, "30", "Seconds until a silent host counts as lost")
    authkey: bytes | None = _option(KEY, None, "A secret that both ends must hold", secret=True)
    allow_pickle: bool = _option(SWITCH, "no", "Pickle other objects, if both ends allow it")
    max_message_bytes: int = _option(SIZE, "64 GiB", "Most that recv allocates for one message")
    max_queued_bytes: int = _option(
        SIZE, "256 MiB", "Unreceived data per connection; above it the sender is held back"
    )
    faults: Mapping[str, Fault] = _option(FAULTS, "none", "Faults to inject, for testing")


FIELDS = {field.name: field for field in dataclasses.fields(Options)}
VARIABLES = {PREFIX + name.upper(): name for name in FIELDS}


def _suggest(name: str, known: Mapping[str, object]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return f"did you mean {nearest}?"


def _parse(name: str, value: object, label: str) -> Any:
    field = FIELDS[name]
    kind: Kind = field.metadata["kind"]
    try:
        return kind.parse(value)
    except (TypeError, ValueError) as error:
        shown = f"{value!r:.100}" if field.repr else f"this {type(value).__name__}"
        failure = TypeError if isinstance(error, TypeError) else ValueError
        raise failure(f"{label} must be {kind.good}; got {shown}") from None


def resolve(keywords: Mapping[str, object]) -> Options:
    """Keywords win over variables, and those over defaults. None, or a blank variable, is unset."""
    values = {}
    for name, value in keywords.items():
        if name not in FIELDS:
            raise TypeError(f"unknown option {name!r}; {_suggest(name, FIELDS)}")
        if value is not None:
            values[name] = _parse(name, value, name)
    for variable in [variable for variable in os.environ if variable.startswith(PREFIX)]:
        text = os.environ[variable]
        if variable not in VARIABLES:
            hint = _suggest(variable.upper(), VARIABLES)
            warnings.warn(f"{variable} is not a pinwire option; {hint}", stacklevel=3)
            continue
        name = VARIABLES[variable]
        if name not in values and (text if name == "authkey" else text.strip()):
            values[name] = _parse(name, text, variable)
    return Options(**values)
