"""Numbers allocations, since HSA has no buffer ids and can repeat an IPC handle's bytes.

An allocation stays in the table until the runtime reports that it was freed. That callback comes on
any thread, even after the interpreter has shut down, so it never takes the GIL.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._devices.rocm.allocation_ids import BUCKET_BITS, Watched
from cython.cimports.pinwire._devices.rocm.calls import (
    STATUS_ERROR_INVALID_ALLOCATION,
    STATUS_ERROR_OUT_OF_RESOURCES,
    IpcHandle,
    amd_ipc_memory_create,
    amd_register_deallocation_callback,
)
from cython.cimports.pinwire._linux import fork
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock

guard = cython.declare(Mutex)
buckets = cython.declare(pointer[pointer[Watched]], NULL)
newest = cython.declare(uint64_t, 0)
owner = cython.declare(uint32_t, 0)  # the fork generation that filled the table


def start() -> None:
    global buckets, owner
    if buckets == NULL:
        buckets = cast(pointer[pointer[Watched]], calloc(1 << BUCKET_BITS, cython.sizeof(p_void)))
    if buckets == NULL:
        raise MemoryError("cannot allocate the table of ROCm allocations")
    owner = fork.generation


def generation_of(base: uint64_t, register_callback: size_t) -> tuple:
    """Returns a status and, if that is 0, the allocation's generation.

    The status is an error for memory whose free the runtime cannot report.
    """
    status: cython.int = 0
    generation: uint64_t = 0
    with cython.nogil:
        lock(address(guard))
        link = link_to(base)
        if link[0] == NULL:
            status = add(link, base, cast(amd_register_deallocation_callback, register_callback))
        if not status:
            generation = link[0].generation
        unlock(address(guard))
    return status, generation


def export(base: uint64_t, length: size_t, generation: uint64_t, create: size_t) -> tuple:
    """Returns a status and the IPC handle.

    The handle is cached, since a second export could break a peer's attach.
    """
    status: cython.int = STATUS_ERROR_INVALID_ALLOCATION
    handle = cython.declare(IpcHandle)
    with cython.nogil:
        lock(address(guard))
        watched = link_to(base)[0]
        if watched != NULL and watched.generation == generation:
            status = 0
            if not watched.exported:
                call = cast(amd_ipc_memory_create, create)
                status = call(cast(p_void, base), length, address(watched.handle))
                watched.exported = not status
            handle = watched.handle
        unlock(address(guard))
    return status, b"" if status else cast(p_char, address(handle))[: cython.sizeof(IpcHandle)]


def is_current(base: uint64_t, generation: uint64_t) -> bint:
    if buckets == NULL or owner != fork.generation:
        return False
    lock(address(guard))
    watched = link_to(base)[0]
    current: bint = watched != NULL and watched.generation == generation
    unlock(address(guard))
    return current


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def link_to(base: uint64_t) -> pointer[pointer[Watched]]:
    """Returns the link to the allocation's entry, or the NULL link where it would go."""
    mixed: uint32_t = cast(uint32_t, base >> 12) * cast(uint32_t, 0x61C88647)
    link = address(buckets[mixed >> (32 - BUCKET_BITS)])
    while link[0] != NULL and link[0].base != base:
        link = address(link[0].next)
    return link


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add(
    link: pointer[pointer[Watched]], base: uint64_t, ask: amd_register_deallocation_callback
) -> cython.int:
    global newest
    watched = cast(pointer[Watched], calloc(1, cython.sizeof(Watched)))
    if watched == NULL:
        return STATUS_ERROR_OUT_OF_RESOURCES
    status = ask(cast(p_void, base), on_free, NULL)
    if status:
        free(watched)
        return status
    newest += 1
    watched.base, watched.generation = base, newest
    link[0] = watched
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_free(base: p_void, data: p_void) -> cython.void:
    if owner != fork.generation:  # a thread of the parent's may have held the lock
        return
    lock(address(guard))
    link = link_to(cast(uint64_t, base))
    watched = link[0]
    if watched != NULL:
        link[0] = watched.next
    unlock(address(guard))
    free(watched)
