"""Formats numbers and makes consoles for the command's output."""

from rich.console import Console

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def console(stderr: bool = False) -> Console:
    """Returns a console that prints text as it is, so a bracket or colon is never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(nbytes / 1024**power, 2):g} {_UNITS[power]}"


def figure(value: float) -> str:
    """Formats a number with three significant digits or more, and no exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(2 - exponent, 0)}f}"
