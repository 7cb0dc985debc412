"""Keeps the pages of shared arrays pinned, so that a device copies them at the bus's full speed.

The pin is on a private second mapping of the pages. Pinning the array's own addresses would
interfere with the application's copies and pins of them. It would also have to be undone before the
arena is unmapped, which may mean waiting for the device.

An arena's owner increments its epoch whenever it frees pages. A pin from an earlier epoch may hold
pages that are no longer the arena's, so it is never used again.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc.stdint import UINT64_MAX, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.engine import Engine
from cython.cimports.pinwire._linux.atomics import Mutex, load, lock, unlock
from cython.cimports.pinwire._linux.pages import PAGE
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._memory.cache import interval_tree, lru
from cython.cimports.pinwire._memory.cache.interval_tree import Index
from cython.cimports.pinwire._memory.cache.lru import INVALIDATED, LruTable, Stats
from cython.cimports.pinwire._memory.host.pinning import (
    _SC_PHYS_PAGES,
    MAX_PINS,
    MREMAP_MAYMOVE,
    Mapped,
    Pin,
    mremap,
    sysconf,
)
from cython.cimports.posix import mman

guard = cython.declare(Mutex)
arenas = cython.declare(Index)
pins = cython.declare(LruTable)
stats = cython.declare(Stats)
most_bytes = cython.declare(uint64_t, sysconf(_SC_PHYS_PAGES) * PAGE // 4)


def enrol(base: p_char, length: uint64_t, epoch: pointer[uint32_t]) -> cython.void:
    """Records a newly mapped arena. If out of memory, the arena is simply never pinned."""
    mapped = cast(pointer[Mapped], calloc(1, sizeof(Mapped)))
    if mapped != NULL:
        mapped.range.start, mapped.epoch = cast(uint64_t, base), epoch
        mapped.range.end = mapped.range.start + (length + PAGE - 1) // PAGE * PAGE
        lock(address(guard))
        interval_tree.add(address(arenas), address(mapped.range))
        unlock(address(guard))


def forget(base: p_char, length: uint64_t) -> cython.void:
    """Invalidates the pins of an arena that is about to be unmapped."""
    start = cast(uint64_t, base)
    lock(address(guard))
    mapped = interval_tree.containing(address(arenas), 0, start, start + length)
    if mapped != NULL:
        interval_tree.remove(address(arenas), mapped)
        free(mapped)
    lru.invalidate(address(pins), 0, start, start + length)
    unlock_and_unpin()


def acquire(engine: Engine, start: p_char, size: uint64_t) -> pointer[Pin]:
    """Returns a pin to release, or NULL if the memory is not in an arena or the cache is full.

    The caller keeps the memory mapped. A full cache evicts nothing, since unpinning waits for the
    whole device.
    """
    low: uint64_t = cast(uint64_t, start) // PAGE * PAGE
    high: uint64_t = (cast(uint64_t, start) + size + PAGE - 1) // PAGE * PAGE
    lock(address(guard))
    pin = cast(pointer[Pin], lru.containing(address(pins), 0, low, high))
    if pin != NULL and pin.pinned_in == load(pin.epoch):
        lru.hold(address(pins), address(pin.entry))
        unlock(address(guard))
        return pin
    if pin != NULL:
        lru.retire(address(pins), address(pin.entry), INVALIDATED)
    mapped = cast(pointer[Mapped], interval_tree.containing(address(arenas), 0, low, high))
    has_room: bint = stats.entries < MAX_PINS and stats.bytes + high - low <= most_bytes
    epoch: pointer[uint32_t] = mapped.epoch if mapped != NULL and has_room else NULL
    unlock_and_unpin()
    # The epoch is 0 if the arena's owner runs a version of pinwire that keeps no epochs.
    return NULL if epoch == NULL or not load(epoch) else new_pin(engine, low, high, epoch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def new_pin(
    engine: Engine, low: uint64_t, high: uint64_t, epoch: pointer[uint32_t]
) -> pointer[Pin]:
    """Pins a range. A refusal is cached too, so that the driver is not asked at every message."""
    pin = cast(pointer[Pin], calloc(1, sizeof(Pin)))
    if pin == NULL:
        return NULL
    pin.entry.range.start, pin.entry.range.end = low, high
    pin.epoch, pin.pinned_in = epoch, load(epoch)
    # With an old size of 0, mremap makes a second mapping of the same pages.
    alias = mremap(cast(p_void, low), 0, high - low, MREMAP_MAYMOVE)
    if alias != mman.MAP_FAILED:
        mman.madvise(alias, high - low, mman.MADV_DONTFORK)
        if engine.pin(cast(p_char, alias), high - low, address(pin.undo)).code:
            mman.munmap(alias, high - low)
        else:
            pin.alias = cast(p_char, alias)
    lock(address(guard))
    lru.add(address(pins), address(pin.entry))
    unlock(address(guard))
    return pin


def release(pin: pointer[Pin]) -> cython.void:
    lock(address(guard))
    lru.release(address(pins), address(pin.entry))
    unlock_and_unpin()


def expire(everything: bint) -> cython.void:
    """Drops the idle pins from earlier epochs, which hold on to freed pages, or all idle pins."""
    lock(address(guard))
    entry = pins.idle.oldest
    while entry != NULL:
        pin, entry = cast(pointer[Pin], entry), entry.newer
        if everything or pin.pinned_in != load(pin.epoch):
            lru.retire(address(pins), address(pin.entry), INVALIDATED)
    unlock_and_unpin()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unlock_and_unpin() -> cython.void:
    while pins.finished.oldest != NULL:
        pin = cast(pointer[Pin], lru.take_finished(address(pins)))
        if pin.alias != NULL:
            releasing.later(pin.undo, pin.alias, pin.entry.range.end - pin.entry.range.start)
        free(pin)
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reset() -> cython.void:
    """Resets the state, at import and in a forked child, which inherits none of the pins."""
    guard.state = guard.waiters = 0
    memset(address(arenas), 0, sizeof(Index))
    memset(address(pins), 0, sizeof(LruTable))
    memset(address(stats), 0, sizeof(Stats))
    pins.stats, pins.max_entries, pins.max_bytes = address(stats), UINT64_MAX, UINT64_MAX


reset()
pthread_atfork(NULL, NULL, reset)
