"""Reads the system's setting for transparent huge pages."""

import re

from pinwire._util.interrupts import reraise_interrupt


def setting() -> str | None:
    """Returns `always`, `madvise` or `never`, or None if the setting cannot be read."""
    try:
        with open("/sys/kernel/mm/transparent_hugepage/enabled") as file:
            choices = file.read()
    except OSError as error:
        reraise_interrupt(error)
        return None
    chosen = re.search(r"\[(\w+)\]", choices)
    return chosen[1] if chosen else None
