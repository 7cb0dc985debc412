"""Reads an argument that must be an integer."""

import operator
from typing import Any

from pinwire._util.interrupts import reraise_interrupt


def read_integer(value: Any, name: str) -> int:
    """Takes what Python takes as an index, such as a NumPy integer."""
    try:
        return operator.index(value)
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} must be an integer; got {type(value).__name__}") from None
