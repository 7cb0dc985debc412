"""The kernel's page sizes, and its setting for transparent huge pages."""

import mmap
import re

from pinwire._util.interrupts import reraise_interrupt


def huge_size() -> int:
    """Returns the size of a huge page. Without sysfs, it is what one page of a page table maps."""
    try:
        with open("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") as file:
            return int(file.read())
    except OSError as error:
        reraise_interrupt(error)
        return mmap.PAGESIZE // 8 * mmap.PAGESIZE


def huge_setting() -> str | None:
    """Returns `always`, `madvise` or `never`, or None if the setting cannot be read."""
    try:
        with open("/sys/kernel/mm/transparent_hugepage/enabled") as file:
            choices = file.read()
    except OSError as error:
        reraise_interrupt(error)
        return None
    chosen = re.search(r"\[(\w+)\]", choices)
    return chosen[1] if chosen else None


PAGE = mmap.PAGESIZE
HUGE_PAGE = huge_size()
