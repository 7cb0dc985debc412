"""Each operation has its own MR set, so it never uses a registration that only another holds."""

import cython
from cython import NULL, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._transport.mr_set import MrTable, Registered


@cython.final
@cython.cclass
class MrSet:
    """The memory regions that one operation holds. Dropping the set releases their leases."""

    def __dealloc__(self) -> None:
        free(self.reach.entries)


def find(reach: pointer[MrTable], start: uint64_t, length: uint64_t) -> pointer[Registered]:
    """Returns the entry that contains the whole range, or NULL."""
    low: cython.size_t = 0
    high: cython.size_t = 0 if reach == NULL else reach.count
    while low < high:
        middle = (low + high) // 2
        if reach.entries[middle].start <= start:
            low = middle + 1
        else:
            high = middle
    if low and start + length <= reach.entries[low - 1].end:
        return reach.entries + low - 1
    return NULL
