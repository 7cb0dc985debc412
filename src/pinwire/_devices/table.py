"""Finds the range that holds an address, where a vendor's library cannot, in a `tsearch` tree."""

import cython
from cython import NULL, address, bint, cast, p_const_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._devices.table import (
    RangeEntry,
    RangeTable,
    tdelete,
    tfind,
    tsearch,
)
from cython.cimports.pinwire._linux.atomics import lock, unlock


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def compare(first: p_const_void, second: p_const_void) -> cython.int:
    """Orders ranges by address, and treats those that overlap as equal."""
    left, right = cast(pointer[RangeEntry], first), cast(pointer[RangeEntry], second)
    if left.base < right.base:
        return -1 if right.base - left.base >= left.length else 0
    return 1 if left.base - right.base >= right.length else 0


def insert(table: pointer[RangeTable], entry: pointer[RangeEntry]) -> bint:
    """Adds an entry, which the caller still owns. Returns False on overlap or lack of memory."""
    lock(address(table.guard))
    node = cast(pointer[pointer[RangeEntry]], tsearch(entry, address(table.root), compare))
    unlock(address(table.guard))
    return node != NULL and node[0] == entry


def remove(table: pointer[RangeTable], entry: pointer[RangeEntry]) -> cython.void:
    lock(address(table.guard))
    tdelete(entry, address(table.root), compare)
    unlock(address(table.guard))


def peek(table: pointer[RangeTable], start: uint64_t, length: uint64_t) -> pointer[RangeEntry]:
    """Returns an entry that overlaps the range, or NULL.

    The caller holds the mutex, or else another lock that every writer of this table holds too.
    """
    key = RangeEntry(start, length, 0, NULL, 0)
    node = cast(pointer[pointer[RangeEntry]], tfind(address(key), address(table.root), compare))
    return NULL if node == NULL else node[0]


def look_up(table: pointer[RangeTable], start: uint64_t, length: uint64_t) -> RangeEntry:
    """Returns a copy of what `peek` finds, or one with a NULL handle. It needs no GIL."""
    found = RangeEntry(0, 0, 0, NULL, 0)
    lock(address(table.guard))
    entry = peek(table, start, length)
    if entry != NULL:
        found = entry[0]
    unlock(address(table.guard))
    return found
