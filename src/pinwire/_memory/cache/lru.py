"""The bookkeeping for a cache of address ranges: reference counts, LRU order, limits and stats.

It needs no GIL, takes no lock and makes no callbacks. The owner allocates the entries, and closes
each one that `take_finished` returns. An entry is returned once, and never while it is held.
"""

import cython
from cython import NULL, address, bint, cast, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._memory.cache import interval_tree
from cython.cimports.pinwire._memory.cache.interval_tree import Range
from cython.cimports.pinwire._memory.cache.lru import (
    DROPPED,
    EVICTED,
    INVALIDATED,
    MERGED,
    Cause,
    LruEntry,
    LruTable,
    Queue,
)


def add(table: pointer[LruTable], entry: pointer[LruEntry]) -> cython.void:
    """Adds an entry whose range is already set, with the caller as its only holder."""
    entry.holders, entry.listed = 1, True
    interval_tree.add(address(table.index), address(entry.range))
    table.stats.entries += 1
    table.stats.bytes += entry.range.end - entry.range.start
    keep_limits(table)


def hold(table: pointer[LruTable], entry: pointer[LruEntry]) -> cython.void:
    if not entry.holders:
        dequeue(address(table.idle), entry)
    entry.holders += 1


def release(table: pointer[LruTable], entry: pointer[LruEntry]) -> bint:
    """True if that was the last holder."""
    entry.holders -= 1
    if entry.holders:
        return False
    enqueue(address(table.idle) if entry.listed else address(table.finished), entry)
    keep_limits(table)
    return True


def retire(table: pointer[LruTable], entry: pointer[LruEntry], cause: Cause) -> cython.void:
    """Removes the entry from the index. It stays valid until its last holder releases it."""
    if not entry.listed:
        return
    entry.listed, entry.cause = False, cause
    table.stats.evictions += cause == EVICTED
    table.stats.invalidations += cause == INVALIDATED
    table.stats.merges += cause == MERGED
    interval_tree.remove(address(table.index), address(entry.range))
    table.stats.entries -= 1
    table.stats.bytes -= entry.range.end - entry.range.start
    if not entry.holders:
        dequeue(address(table.idle), entry)
        enqueue(address(table.finished), entry)


def invalidate(
    table: pointer[LruTable], space: cython.int, start: uint64_t, end: uint64_t
) -> cython.void:
    """Retires the entries that overlap a range."""
    entry = overlapping(table, space, start, end, NULL)
    while entry != NULL:
        retire(table, entry, INVALIDATED)
        entry = overlapping(table, space, start, end, NULL)


def evict_idle(table: pointer[LruTable]) -> uint64_t:
    count: uint64_t = 0
    while table.idle.oldest != NULL:
        retire(table, table.idle.oldest, EVICTED)
        count += 1
    return count


def retire_all(table: pointer[LruTable]) -> cython.void:
    while table.idle.oldest != NULL:
        retire(table, table.idle.oldest, DROPPED)
    while table.index.root != NULL:
        retire(table, cast(pointer[LruEntry], table.index.root), DROPPED)
    interval_tree.clear(address(table.index))


def take_finished(table: pointer[LruTable]) -> pointer[LruEntry]:
    entry = table.finished.oldest
    if entry != NULL:
        dequeue(address(table.finished), entry)
    return entry


def containing(
    table: pointer[LruTable], space: cython.int, start: uint64_t, end: uint64_t
) -> pointer[LruEntry]:
    return cast(
        pointer[LruEntry], interval_tree.containing(address(table.index), space, start, end)
    )


def overlapping(
    table: pointer[LruTable],
    space: cython.int,
    start: uint64_t,
    end: uint64_t,
    after: pointer[LruEntry],
) -> pointer[LruEntry]:
    """Returns overlapping entries by address: the first if `after` is NULL, else the next."""
    found = interval_tree.overlapping(
        address(table.index), space, start, end, cast(pointer[Range], after)
    )
    return cast(pointer[LruEntry], found)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def keep_limits(table: pointer[LruTable]) -> cython.void:
    stats = table.stats
    while table.idle.oldest != NULL and (
        stats.entries > table.max_entries or stats.bytes > table.max_bytes
    ):
        retire(table, table.idle.oldest, EVICTED)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def enqueue(queue: pointer[Queue], entry: pointer[LruEntry]) -> cython.void:
    entry.older, entry.newer = queue.newest, NULL
    if queue.newest == NULL:
        queue.oldest = entry
    else:
        queue.newest.newer = entry
    queue.newest = entry


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def dequeue(queue: pointer[Queue], entry: pointer[LruEntry]) -> cython.void:
    if entry.older == NULL:
        queue.oldest = entry.newer
    else:
        entry.older.newer = entry.newer
    if entry.newer == NULL:
        queue.newest = entry.older
    else:
        entry.newer.older = entry.older
