"""Finds the tensor at an address, which libnrt cannot do, in a `tsearch` tree.

A writer holds both the GIL and the table's mutex, so a reader needs only one of them.
"""

import cython
from cython import NULL, address, bint, cast, p_const_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._devices.neuron.table import (
    TensorEntry,
    TensorTable,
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
    left, right = cast(pointer[TensorEntry], first), cast(pointer[TensorEntry], second)
    if left.base < right.base:
        return -1 if right.base - left.base >= left.length else 0
    return 1 if left.base - right.base >= right.length else 0


def insert(table: pointer[TensorTable], entry: pointer[TensorEntry]) -> bint:
    """Adds an entry, which the caller still owns. Returns False on overlap or lack of memory."""
    lock(address(table.guard))
    node = cast(pointer[pointer[TensorEntry]], tsearch(entry, address(table.root), compare))
    unlock(address(table.guard))
    return node != NULL and node[0] == entry


def remove(table: pointer[TensorTable], entry: pointer[TensorEntry]) -> cython.void:
    lock(address(table.guard))
    tdelete(entry, address(table.root), compare)
    unlock(address(table.guard))


def peek(table: pointer[TensorTable], start: uint64_t, length: uint64_t) -> pointer[TensorEntry]:
    """Returns an entry that overlaps the range, or NULL. The caller holds the GIL or the mutex."""
    key = TensorEntry(start, length, 0, NULL, 0)
    node = cast(pointer[pointer[TensorEntry]], tfind(address(key), address(table.root), compare))
    return NULL if node == NULL else node[0]


def look_up(table: pointer[TensorTable], start: uint64_t, length: uint64_t) -> TensorEntry:
    """Returns a copy of what `peek` finds, or one with a NULL handle. It needs no GIL."""
    found = TensorEntry(0, 0, 0, NULL, 0)
    lock(address(table.guard))
    entry = peek(table, start, length)
    if entry != NULL:
        found = entry[0]
    unlock(address(table.guard))
    return found
