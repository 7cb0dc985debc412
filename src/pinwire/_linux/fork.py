"""Keeps a forked child from using its parent's descriptors, even when C code does the fork.

In the child, each tracked descriptor is replaced with a dummy instead of being closed. The object
that owns it still holds the number and will close it later, so the number must not be reused.
"""

import os

import cython
from cython import NULL, address, cast, p_char
from cython.cimports.libc.stdlib import realloc
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock
from cython.cimports.pinwire._linux.syscalls import O_CLOEXEC, dup3, pthread_atfork
from cython.cimports.posix.unistd import close

from pinwire._util.unpatched import RLock

generation = 0
guard = cython.declare(Mutex)
kept = cython.declare(p_char, NULL)  # one flag for each descriptor number
capacity = cython.declare(cython.int, 0)
dummy = cython.declare(cython.int, -1)


def current_generation() -> cython.int:
    return generation


class PerProcess:
    """A value that `make` gives at its first use, and gives again in a forked child."""

    def __init__(self, make: object) -> None:
        # Both are by generation. A child may inherit its parent's lock while that is held.
        self._make, self._values, self._guards = make, {}, {}

    def get(self) -> object:
        if generation not in self._values:
            with self._guards.setdefault(generation, RLock()):
                if generation not in self._values:
                    self._values.setdefault(generation, self._make())
        return self._values[generation]

    def peek(self) -> object:
        """Returns the value, or None if this process has not made it."""
        return self._values.get(generation)


def close_on_fork(fd: cython.int) -> cython.int:
    global dummy
    if dummy < 0:
        dummy = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    if not try_close_on_fork(fd):
        raise MemoryError(f"cannot allocate {2 * fd + 64} bytes to track descriptors")
    return fd


def try_close_on_fork(fd: cython.int) -> cython.bint:
    """Tracks a descriptor without the GIL, and returns False if out of memory.

    `close_on_fork` must have run once before, since it creates the dummy descriptor.
    """
    global kept, capacity
    lock(address(guard))
    if fd >= capacity:
        size: cython.int = 2 * fd + 64
        grown = cast(p_char, realloc(kept, size))
        if grown == NULL:
            unlock(address(guard))
            return False
        memset(grown + capacity, 0, size - capacity)
        kept, capacity = grown, size
    kept[fd] = 1
    unlock(address(guard))
    return True


def forget(fd: cython.int) -> cython.void:
    """Stops tracking a descriptor. Call it before closing, since the number will be reused."""
    lock(address(guard))
    if 0 <= fd < capacity:
        kept[fd] = 0
    unlock(address(guard))


def close_tracked(fd: cython.int) -> cython.void:
    if fd >= 0:
        forget(fd)
        close(fd)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def before_fork() -> cython.void:
    lock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_parent() -> cython.void:
    unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    global generation
    generation += 1
    guard.state = guard.waiters = 0
    for fd in range(capacity):
        if kept[fd]:
            dup3(dummy, fd, O_CLOEXEC)
            kept[fd] = 0


pthread_atfork(before_fork, in_parent, in_child)
