"""Numbers allocations, since HSA has no buffer ids and can repeat an IPC handle's bytes.

An allocation stays in the table until the runtime reports that it was freed. That callback comes on
any thread, even after the interpreter has shut down, so it never takes the GIL.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._devices.engine import Locator
from cython.cimports.pinwire._devices.rocm.allocation_ids import BUCKET_BITS, Watched
from cython.cimports.pinwire._devices.rocm.calls import (
    EXT_POINTER_TYPE_HSA,
    STATUS_ERROR_INVALID_ALLOCATION,
    STATUS_ERROR_OUT_OF_RESOURCES,
    IpcHandle,
    PointerInfo,
    hsa,
    is_inherited,
)
from cython.cimports.pinwire._linux.atomics import Mutex, lock, unlock

guard = cython.declare(Mutex)
buckets = cython.declare(pointer[pointer[Watched]], NULL)
newest = cython.declare(uint64_t, 0)


@cython.final
@cython.cclass
class RocmLocator(Locator):
    def generation_at(self, addr: uint64_t) -> uint64_t:
        info = cython.declare(PointerInfo)
        info.size = cython.sizeof(info)
        if not addr or is_inherited():
            return 0
        if hsa.amd_pointer_info(cast(p_void, addr), address(info), NULL, NULL, NULL):
            return 0
        return (
            current(cast(uint64_t, info.agentBaseAddress))
            if info.type == EXT_POINTER_TYPE_HSA
            else 0
        )


def start() -> None:
    global buckets
    if buckets == NULL:
        buckets = cast(pointer[pointer[Watched]], calloc(1 << BUCKET_BITS, cython.sizeof(p_void)))
    if buckets == NULL:
        raise MemoryError("cannot allocate the table of ROCm allocations")


def generation_of(base: uint64_t) -> tuple:
    """Returns a status and, if that is 0, the allocation's generation.

    The status is an error for memory whose free the runtime cannot report.
    """
    status: cython.int = 0
    generation: uint64_t = 0
    with cython.nogil:
        lock(address(guard))
        link = link_to(base)
        if link[0] == NULL:
            status = add(link, base)
        if not status:
            generation = link[0].generation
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
        watched = link_to(base)[0]
        if watched != NULL and watched.generation == generation:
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
    return generation != 0 and current(base) == generation


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def current(base: uint64_t) -> uint64_t:
    """Returns the generation of the allocation that starts at `base`, or 0 if none is listed."""
    if buckets == NULL or is_inherited():
        return 0
    lock(address(guard))
    watched = link_to(base)[0]
    generation: uint64_t = 0 if watched == NULL else watched.generation
    unlock(address(guard))
    return generation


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
def add(link: pointer[pointer[Watched]], base: uint64_t) -> cython.int:
    global newest
    watched = cast(pointer[Watched], calloc(1, cython.sizeof(Watched)))
    if watched == NULL:
        return STATUS_ERROR_OUT_OF_RESOURCES
    status = hsa.amd_register_deallocation_callback(cast(p_void, base), on_free, NULL)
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
    if is_inherited():  # a thread of the parent's may have held the lock
        return
    lock(address(guard))
    link = link_to(cast(uint64_t, base))
    watched = link[0]
    if watched != NULL:
        link[0] = watched.next
    unlock(address(guard))
    free(watched)
