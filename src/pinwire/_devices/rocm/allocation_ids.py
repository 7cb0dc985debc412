"""Numbers allocations, since HSA has no buffer ids and can repeat an IPC handle's bytes.

An allocation stays in the table until the runtime reports that it was freed. That callback comes on
any thread, even after the interpreter has shut down, so it never takes the GIL. The table also has
the open mappings of other processes' memory, with the generation 0. So a copy between memory that
has been seen before asks the runtime about neither side.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._devices import table
from cython.cimports.pinwire._devices.engine import Locator
from cython.cimports.pinwire._devices.rocm.allocation_ids import Watched
from cython.cimports.pinwire._devices.rocm.calls import (
    STATUS_ERROR_INVALID_ALLOCATION,
    STATUS_ERROR_OUT_OF_RESOURCES,
    IpcHandle,
    hsa,
    is_inherited,
)
from cython.cimports.pinwire._devices.table import RangeEntry, RangeTable
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock

guard = cython.declare(Mutex)  # held across the runtime's calls, which the table's own is not
known = cython.declare(RangeTable)
newest = cython.declare(uint64_t, 0)


@cython.final
@cython.cclass
class RocmLocator(Locator):
    def generation_at(self, addr: uint64_t) -> uint64_t:
        return entry_at(addr).generation


def generation_of(base: uint64_t, length: uint64_t) -> tuple:
    """Returns a status and, if that is 0, the allocation's generation.

    The status is an error for memory whose free the runtime cannot report.
    """
    status: cython.int = 0
    generation: uint64_t = 0
    with cython.nogil:
        lock(address(guard))
        if find(base) == NULL:
            status = watch(base, length)
        if not status:
            generation = find(base).entry.generation
        unlock(address(guard))
    return status, generation


def export(base: uint64_t, length: size_t, generation: uint64_t) -> tuple:
    """Returns a status and the IPC handle.

    The handle is cached, since a second export could break a peer's attach.
    """
    status: cython.int = STATUS_ERROR_INVALID_ALLOCATION
    handle = cython.declare(IpcHandle)
    with cython.nogil:
        lock(address(guard))
        watched = find(base)
        if watched != NULL and watched.entry.generation == generation:
            status = 0
            if not watched.exported:
                status = hsa.amd_ipc_memory_create(
                    cast(p_void, base), length, address(watched.handle)
                )
                watched.exported = not status
            handle = watched.handle
        unlock(address(guard))
    return status, b"" if status else cast(p_char, address(handle))[: cython.sizeof(IpcHandle)]


def is_current(base: uint64_t, generation: uint64_t) -> bint:
    found = entry_at(base)
    return generation != 0 and found.base == base and found.generation == generation


def entry_at(addr: uint64_t) -> RangeEntry:
    """Returns the allocation or mapping that holds the address, or all zeros."""
    if is_inherited():  # a thread of the parent's may have held the lock
        return RangeEntry(0, 0, 0, NULL, 0)
    return table.look_up(address(known), addr, 1)


def add_mapping(base: p_char, length: uint64_t) -> cython.void:
    """Lists a mapping, if it can. Call `on_free` before closing it."""
    lock(address(guard))
    add(cast(uint64_t, base), length, 0)
    unlock(address(guard))


def on_free(base: p_void, data: p_void) -> cython.void:
    if not is_inherited():
        lock(address(guard))
        remove(find(cast(uint64_t, base)))
        unlock(address(guard))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find(base: uint64_t) -> pointer[Watched]:
    """Returns the entry that starts at `base`, or NULL. The caller holds `guard`."""
    entry = table.peek(address(known), base, 1)
    return cast(pointer[Watched], entry if entry != NULL and entry.base == base else NULL)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def watch(base: uint64_t, length: uint64_t) -> cython.int:
    global newest
    status = hsa.amd_register_deallocation_callback(cast(p_void, base), on_free, NULL)
    if status:
        return status
    newest += 1
    return 0 if add(base, length, newest) else STATUS_ERROR_OUT_OF_RESOURCES


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add(base: uint64_t, length: uint64_t, generation: uint64_t) -> bint:
    watched = cast(pointer[Watched], calloc(1, cython.sizeof(Watched)))
    if watched != NULL:
        watched.entry = RangeEntry(base, length, generation, NULL, 0)
        if table.insert(address(known), address(watched.entry)):
            return True
    free(watched)
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def remove(watched: pointer[Watched]) -> cython.void:
    if watched != NULL:
        table.remove(address(known), address(watched.entry))
        free(watched)
