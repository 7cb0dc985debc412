"""Each operation has its own registrations, so that it never sees one that another kept alive."""

import cython
from cython import NULL, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.pinwire._transport.mr_set import MrTable, Registered


@cython.final
@cython.cclass
class MrSet:
    """Dropping it releases the leases."""

    def __dealloc__(self) -> None:
        free(self.reach.entries)


def find(reach: pointer[MrTable], start: uint64_t, length: uint64_t) -> pointer[Registered]:
    """The entry that contains those bytes, or NULL."""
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
