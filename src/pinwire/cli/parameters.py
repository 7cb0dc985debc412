"""Reads the values of command-line options, so that a bad one is refused before any work."""

import importlib
import os
import re
from contextlib import suppress
from pathlib import Path

import click

from pinwire._options import SECONDS, SIZE, warn_if_ambiguous
from pinwire._util.warn import warn
from pinwire._wireup import unix_address
from pinwire._wireup.tcp_address import FORM, HostAddress
from pinwire.cli.bench.plot import FORMATS


def sizes(_context: click.Context, _option: click.Parameter, lists: tuple[str, ...]) -> list[int]:
    text = ",".join(lists)
    words = [word.strip() for word in text.split(",") if word.strip()]
    found = sorted({_size(word) for word in words or [text]})
    for given in lists:
        # Warn of a comma that may be part of one number, as in 65,536 or 1,5MB.
        if match := re.search(r"(?<![^,\s])(\d{1,3}),((\d{3})\b|\d\s*[a-zA-Z]+)", given):
            one = match[1] + (match[3] or f".{match[2]}")
            warn(f"{match[0]} is read as the sizes {match[1]} and {match[2]}, and not as {one}")
    return found


def _size(word: str) -> int:
    with suppress(ValueError):
        if size := SIZE.parse(word):
            warn_if_ambiguous(word, "a size")
            return int(size)
    raise click.BadParameter(f"each must be {SIZE.good}, and at least 1; got {word!r}")


def seconds(_context: click.Context, _option: click.Parameter, text: str) -> float:
    with suppress(ValueError):
        if value := SECONDS.parse(text):
            warn_if_ambiguous(text, "--seconds")
            return float(value)
    raise click.BadParameter(f"must be a number of seconds above 0; got {text!r}")


def host(_context: click.Context, option: click.Parameter, text: str | None) -> HostAddress | None:
    if text is None:
        return None
    if not text.strip().lower().startswith("tcp://"):
        raise click.BadParameter(f"must be {FORM}; got {text!r}")
    try:
        where = unix_address.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    assert isinstance(where, HostAddress)
    if option.name == "connect" and where.port == 0:
        raise click.BadParameter("needs the port that --listen printed, and not 0")
    if not os.environ.get("PINWIRE_AUTHKEY"):
        raise click.UsageError(f"{where} needs a key: set PINWIRE_AUTHKEY alike on both hosts")
    return where


def plot_file(_context: click.Context, _option: click.Parameter, text: str | None) -> Path | None:
    if text is None:
        return None
    path = Path(os.path.expanduser(text))
    if path.suffix.lower().removeprefix(".") not in FORMATS:
        endings = ", ".join(f".{name}" for name in FORMATS)
        raise click.BadParameter(f"the name must end in one of {endings}; got {text!r}")
    if not os.path.isdir(path.parent):
        raise click.BadParameter(f"there is no folder {str(path.parent)!r}")
    try:
        # Only opening the file shows whether it is writable. An existing file keeps its contents
        # until the run has succeeded.
        is_new = not os.path.lexists(path)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if is_new:
            path.unlink()
    except OSError as error:
        raise click.BadParameter(f"cannot write {text!r}: {error.strerror}") from None
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise click.UsageError(
            f"--plot needs matplotlib ({error}); run: pip install matplotlib"
        ) from None
    return path
