"""Whether this system wants transparent huge pages used."""

import re
from pathlib import Path

from pinwire._util.interrupts import reraise_interrupt


def setting() -> str | None:
    """`always`, `madvise` or `never`; None if the kernel has none, or does not say."""
    try:
        choices = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError as error:
        reraise_interrupt(error)
        return None
    chosen = re.search(r"\[(\w+)\]", choices)
    return chosen[1] if chosen else None
