"""Declares each option once, with its type, default and help, for keywords and the environment."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from fractions import Fraction
from typing import Any, NamedTuple, TypedDict

from pinwire._faults import SITES, Fault, parse_faults
from pinwire._util.interrupts import reraise_interrupt
from pinwire._util.warn import warn
from pinwire.errors import UnavailableError

PREFIX = "PINWIRE_"
_YES = ("yes", "on", "true", "1")
_NO = ("no", "off", "false", "0")
_SIZE = re.compile(r"(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(b?)")
_MAX_SIZE = 2**60
_TIME = re.compile(r"(.*?)(us|µs|ms|s|sec|min|h|)", re.DOTALL)
_TIME_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "min": 60, "h": 3600}
# 1.000 is a thousand in many countries.
_GROUPED = re.compile(r"\s*([1-9]\d{0,2})\.(\d{3})(?!\d)(.*)")


class Kind(NamedTuple):
    """A type of option value: its parser, and a description of valid values for error messages."""

    parse: Callable[[Any], Any]
    good: str


def _word(value: object) -> str:
    if not isinstance(value, str | numbers.Real) and type(value).__name__ not in ("bool", "bool_"):
        raise TypeError
    return str(value).strip().lower()


def _choice(*names: str, yes: str = "", no: str = "") -> Kind:
    """Makes a `Kind` that accepts one of `names`. True and false words map to `yes` and `no`."""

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
    if size > _MAX_SIZE:
        raise ValueError
    return int(size)


def _seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    match = _TIME.fullmatch(_word(value))
    assert match
    seconds = float(match[1]) * _TIME_UNITS.get(match[2], 1)
    if not 0 <= seconds < math.inf:
        raise ValueError
    return seconds


def _spin(value: object) -> float | None:
    is_measured = isinstance(value, str) and _word(value) in ("measured", "auto")
    return None if is_measured else _seconds(value)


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
SECONDS = Kind(_seconds, "a number of seconds, 0 or more, or a time such as 30s or 500ms")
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
        Kind(_name, "a name"), None, "The libfabric provider or card of the fabric transport"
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
    encrypt: bool = _option(SWITCH, "no", "Put what goes over TCP in TLS, keyed by the authkey")
    allow_pickle: bool = _option(SWITCH, "no", "Pickle other objects, if both ends allow it")
    max_message_bytes: int = _option(SIZE, "64 GiB", "Most that recv allocates for one message")
    max_queued_bytes: int = _option(
        SIZE, "256 MiB", "Unreceived data per connection; above it the sender is held back"
    )
    max_mapped_bytes: int = _option(
        SIZE, "1 TiB", "Most of a peer's device memory that stays mapped between messages"
    )
    faults: Mapping[str, Fault] = _option(FAULTS, "none", "Faults to inject, for testing")
    name: str | None = None  # names one connection, so it has no environment variable


class Keywords(TypedDict, total=False):
    """The options, for type checkers. None leaves one unset."""

    transport: str | None
    provider: str | None
    cma: str | bool | None
    eager_limit: float | str | None
    cache: str | bool | None
    gdrcopy: int | str | None
    strict: int | str | None
    spin: float | timedelta | str | None
    peer_timeout: float | timedelta | str | None
    authkey: str | bytes | bytearray | memoryview | None
    encrypt: int | str | None
    allow_pickle: int | str | None
    max_message_bytes: float | str | None
    max_queued_bytes: float | str | None
    max_mapped_bytes: float | str | None
    faults: str | None


FIELDS = {field.name: field for field in dataclasses.fields(Options) if field.metadata}
VARIABLES = {PREFIX + name.upper(): name for name in FIELDS}


def _suggest(name: str, known: Mapping[str, object]) -> str:
    short = {one.removeprefix(PREFIX).lower(): one for one in known}
    typed = name.removeprefix(PREFIX).lower()[:100]
    import difflib  # only a misspelt name needs it

    nearest = difflib.get_close_matches(typed, list(short), n=1, cutoff=0.7)
    nearest += [one for one in short if len(typed) > 2 and typed in one]
    return f"did you mean {short[nearest[0]]}?" if nearest else "docs/options.md lists them all"


def warn_if_ambiguous(text: str, label: str) -> None:
    if match := _GROUPED.fullmatch(text):
        whole, fraction, unit = match.groups()
        read, other = f"{float(f'{whole}.{fraction}'):g}{unit}", f"{whole}{fraction}{unit}"
        warn(f"{label} is {text.strip()}, which is read as {read} and not as {other}; write either")


def _parse(name: str, value: object, label: str) -> Any:
    field = FIELDS[name]
    kind: Kind = field.metadata["kind"]
    try:
        parsed = kind.parse(value)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        shown = f"{value!r:.100}" if field.repr else f"this {type(value).__name__}"
        failure = TypeError if isinstance(error, TypeError) else ValueError
        raise failure(f"{label} must be {kind.good}; got {shown}") from None
    if kind is KEY and not parsed.strip(b" \t\r\n\"'"):
        warn(f"{label} holds only spaces, a line end or quotes, so anyone can guess the key")
    elif kind in (SIZE, SECONDS, SPIN) and isinstance(value, str):
        warn_if_ambiguous(value, label)
    return parsed


def check_local(options: Options) -> None:
    """Refuses options that need a tcp:// address, where there is none."""
    if options.transport not in ("auto", "shm"):
        raise UnavailableError(
            f"there is no {options.transport} transport without a tcp:// address; "
            "those present: shm"
        )


def resolve(keywords: Mapping[str, object], name: object = None) -> Options:
    """Builds the options from keywords, then environment variables, then defaults.

    A keyword of None, or a blank variable, counts as unset.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a str; got {type(name).__name__}")
    values: dict[str, Any] = {"name": name and str.__str__(name)}
    for option, value in keywords.items():
        if option not in FIELDS:
            raise TypeError(f"unknown option {option!r}; {_suggest(option, FIELDS)}")
        if value is not None:
            values[option] = _parse(option, value, option)
    for variable in [variable for variable in os.environ if variable.startswith(PREFIX)]:
        text = os.environ[variable]
        if variable == "PINWIRE_ADDRESS":  # an argument of `group`, and not an option
            continue
        if variable not in VARIABLES:
            hint = _suggest(variable.upper(), VARIABLES)
            warn(f"{variable} is not a pinwire option; {hint}")
            continue
        option = VARIABLES[variable]
        if option not in values and (text if option == "authkey" else text.strip()):
            values[option] = _parse(option, text, variable)
    return Options(**values)
