"""Keeps one peer's allocations mapped between messages. Any thread may call, without the GIL.

Opening and closing happen under the lock: drivers refuse to map an allocation twice, so two threads
must not both open it, and a stale mapping must be closed before its successor is opened.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.errno import EBADF, EEXIST, EINVAL, ENOMEM
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcmp
from cython.cimports.pinwire._devices.engine import MAX_HANDLE_BYTES
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import lock, unlock
from cython.cimports.pinwire._memory.cache import lru
from cython.cimports.pinwire._memory.cache.lru import INVALIDATED
from cython.cimports.pinwire._memory.cache.mappings import (
    ALREADY_MAPPED,
    BLOCK,
    IpcCache,
    Key,
    Mapping,
    Opener,
)


def new_cache(max_entries: uint64_t, max_bytes: uint64_t) -> pointer[IpcCache]:
    """NULL if there is no memory."""
    cache = cast(pointer[IpcCache], calloc(1, sizeof(IpcCache)))
    if cache != NULL:
        cache.table.max_entries, cache.table.max_bytes = max_entries, max_bytes
        cache.table.stats = address(cache.stats)
        cache.users = 1
        cache.fork_generation = fork.generation
    return cache


def acquire(
    cache: pointer[IpcCache],
    key: pointer[Key],
    opener: pointer[Opener],
    mapping: pointer[pointer[Mapping]],
) -> cython.int:
    """Stores a mapping that the caller must release, and returns 0 or an errno.

    The errno is the opener's own, EEXIST if the driver still reports ALREADY_MAPPED after a retry,
    EINVAL for a malformed key, or EBADF in a forked child.
    """
    if key.base + key.length <= key.base or key.handle_size > MAX_HANDLE_BYTES:
        return EINVAL
    if not enter(cache):
        return EBADF
    error: cython.int = 0
    found = find(cache, key.device, key.base)
    if found != NULL and is_same(address(found.key), key):
        cache.stats.hits += 1
        lru.hold(address(cache.table), address(found.entry))
        mapping[0] = found
    else:
        cache.stats.misses += 1
        if found != NULL:
            lru.retire(address(cache.table), address(found.entry), INVALIDATED)
            close_finished(cache)
        error = open_mapping(cache, key, opener, mapping)
    leave(cache)
    return error


def release(mapping: pointer[Mapping]) -> cython.void:
    """Releases a mapping. This is allowed even after `forget` or `close_cache`."""
    cache = mapping.cache
    if enter(cache):
        lru.release(address(cache.table), address(mapping.entry))
        leave(cache)


def forget(
    cache: pointer[IpcCache], device: cython.int, base: uint64_t, generation: uint64_t
) -> cython.void:
    """Invalidates the mapping of an allocation that the peer has freed."""
    if enter(cache):
        found = find(cache, device, base)
        if found != NULL and found.key.generation == generation:
            lru.retire(address(cache.table), address(found.entry), INVALIDATED)
        leave(cache)


def invalidate(
    cache: pointer[IpcCache], device: cython.int, start: uint64_t, end: uint64_t
) -> cython.void:
    """Invalidates the mappings that overlap a range of the peer's addresses."""
    if enter(cache):
        lru.invalidate(address(cache.table), device, start, end)
        leave(cache)


def first_within(
    cache: pointer[IpcCache], device: cython.int, start: uint64_t, end: uint64_t
) -> pointer[Mapping]:
    """Returns the lowest mapping that overlaps the range, or NULL.

    It is not held, so the caller must be the cache's only user.
    """
    found: pointer[Mapping] = NULL
    if enter(cache):
        entry = lru.overlapping(address(cache.table), device, start, end, NULL)
        found = cast(pointer[Mapping], entry)
        leave(cache)
    return found


def evict_idle(cache: pointer[IpcCache]) -> cython.void:
    if enter(cache):
        lru.evict_idle(address(cache.table))
        leave(cache)


def close_cache(cache: pointer[IpcCache]) -> cython.void:
    """Closes the cache of a peer that has gone. Only `release` may follow; the last frees it."""
    if cache != NULL and enter(cache):
        lru.retire_all(address(cache.table))
        cache.users -= 1
        leave(cache)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def enter(cache: pointer[IpcCache]) -> bint:
    """Takes the lock, or returns False in a forked child.

    There the lock may be held for ever, and device drivers do not work.
    """
    if cache.fork_generation != fork.generation:
        return False
    lock(address(cache.guard))
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def leave(cache: pointer[IpcCache]) -> cython.void:
    close_finished(cache)
    unused: bint = cache.users == 0
    unlock(address(cache.guard))
    if unused:
        free(cache)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_finished(cache: pointer[IpcCache]) -> cython.void:
    while cache.table.finished.oldest != NULL:
        mapping = cast(pointer[Mapping], lru.take_finished(address(cache.table)))
        mapping.opener.close(mapping.opener.context, address(mapping.key), mapping.address)
        free(mapping)
        cache.users -= 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find(cache: pointer[IpcCache], device: cython.int, base: uint64_t) -> pointer[Mapping]:
    """Returns the listed mapping that starts at `base`, skipping stale ones that overlap it."""
    table = address(cache.table)
    entry = lru.containing(table, device, base, base + 1)
    if entry != NULL and entry.range.start != base:
        entry = lru.overlapping(table, device, base, base + 1, NULL)
        while entry != NULL and entry.range.start != base:
            entry = lru.overlapping(table, device, base, base + 1, entry)
    return cast(pointer[Mapping], entry)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_same(first: pointer[Key], second: pointer[Key]) -> bint:
    return (
        first.length == second.length
        and first.generation == second.generation
        and first.handle_size == second.handle_size
        and memcmp(first.handle, second.handle, first.handle_size) == 0
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_mapping(
    cache: pointer[IpcCache],
    key: pointer[Key],
    opener: pointer[Opener],
    mapping: pointer[pointer[Mapping]],
) -> cython.int:
    new = cast(pointer[Mapping], calloc(1, sizeof(Mapping)))
    if new == NULL:
        return ENOMEM
    new.key, new.opener, new.cache = key[0], opener[0], cache
    error = opener.open(opener.context, address(new.key), address(new.address))
    if error in (ALREADY_MAPPED, ENOMEM):
        if error == ALREADY_MAPPED:
            drop_idle_overlaps(cache, key)
        else:
            lru.evict_idle(address(cache.table))
        close_finished(cache)
        cache.stats.retries += 1
        error = opener.open(opener.context, address(new.key), address(new.address))
    if error:
        free(new)
        return EEXIST if error == ALREADY_MAPPED else error
    new.entry.range.space = key.device
    new.entry.range.start, new.entry.range.end = key.base, key.base + key.length
    lru.add(address(cache.table), address(new.entry))
    cache.users += 1
    mapping[0] = new
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_idle_overlaps(cache: pointer[IpcCache], key: pointer[Key]) -> cython.void:
    """Drops the idle mappings in the key's blocks.

    A driver maps whole blocks, so even a stale neighbour can make a small allocation fail to map.
    """
    table = address(cache.table)
    start: uint64_t = key.base - key.base % BLOCK
    end: uint64_t = key.base + key.length
    end = max(end, end + -end % BLOCK)
    entry = lru.overlapping(table, key.device, start, end, NULL)
    while entry != NULL:
        if not entry.holders:
            lru.retire(table, entry, INVALIDATED)
        entry = lru.overlapping(table, key.device, start, end, entry)
