"""Maps a peer's device allocations through a cache. Only one thread at a time may use the cache.

The chunks of a segment, as PyTorch calls a reserved range of virtual memory, are mapped at their
own offsets in a range of the same length. So an array that spans chunks keeps its strides here.
All of a segment's chunks that the cache lists lie in one such range.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_void, pointer, sizeof
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcpy
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.engine import IS_MAPPED, NO_DEVICE_MEMORY, Engine, Outcome
from cython.cimports.pinwire._memory.cache import mappings
from cython.cimports.pinwire._memory.cache.mappings import IpcCache, Key, Mapping, Opener
from cython.cimports.pinwire._memory.device.peer_memory import Chunk, Segment


def acquire(
    cache: pointer[IpcCache],
    key: pointer[Key],
    engine: Engine,
    fd: cython.int,
    mapping: pointer[pointer[Mapping]],
) -> cython.int:
    """Like `mappings.acquire`. Returns EAGAIN if it needs a descriptor, and `fd` is -1."""
    chunk = Chunk(0, 0, fd)
    if not key.handle_size:
        chunk = chunk_of(key)
        chunk.fd = fd
        memcpy(key.handle, address(chunk), sizeof(Chunk))
    end: uint64_t = chunk.segment_base + chunk.segment_length
    if not chunk.segment_base <= key.base < key.base + key.length <= end:
        opener = Opener(open_allocation, close_allocation, cast(p_void, engine))
        return mappings.acquire(cache, key, address(opener), mapping)
    error = acquire_chunk(cache, key, engine, mapping)
    if error == errno.EBUSY:
        # Unmapping its predecessor waits for the user's kernels, so the segment moves instead.
        mappings.invalidate(cache, key.device, chunk.segment_base, end)
        error = acquire_chunk(cache, key, engine, mapping)
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def chunk_of(key: pointer[Key]) -> Chunk:
    chunk = cython.declare(Chunk)
    memcpy(address(chunk), key.handle, sizeof(Chunk))  # the handle is not aligned
    return chunk


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def acquire_chunk(
    cache: pointer[IpcCache], key: pointer[Key], engine: Engine, mapping: pointer[pointer[Mapping]]
) -> cython.int:
    segment = hold_segment(cache, key, engine)
    if segment == NULL:
        return errno.ENOMEM
    if chunk_of(key).fd >= 0:  # it was a miss, so whatever lies in its place is stale
        mappings.invalidate(cache, key.device, key.base, key.base + key.length)
    opener = Opener(open_chunk, close_chunk, segment)
    error = mappings.acquire(cache, key, address(opener), mapping)
    release_segment(segment)
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def hold_segment(cache: pointer[IpcCache], key: pointer[Key], engine: Engine) -> pointer[Segment]:
    """Returns the segment of the chunk's listed neighbours, or a new one, or NULL."""
    chunk = chunk_of(key)
    base, length = chunk.segment_base, chunk.segment_length
    neighbour = mappings.first_within(cache, key.device, base, base + length)
    segment: pointer[Segment] = NULL
    if neighbour != NULL and neighbour.opener.close == close_chunk:
        segment = cast(pointer[Segment], neighbour.opener.context)
    if segment == NULL or segment.base != base or segment.length != length:
        mappings.invalidate(cache, key.device, base, base + length)  # the peer has freed those
        segment = cast(pointer[Segment], calloc(1, sizeof(Segment)))
        if segment == NULL:
            return NULL
        segment.engine, segment.base, segment.length = cast(p_void, engine), base, length
    segment.users += 1
    return segment


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def release_segment(segment: pointer[Segment]) -> cython.void:
    segment.users -= 1
    if not segment.users:
        if segment.address != NULL:
            cast(Engine, segment.engine).unreserve(segment.address, segment.length)
        free(segment)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_chunk(context: p_void, key: pointer[Key], addr: pointer[p_char]) -> cython.int:
    segment, fd = cast(pointer[Segment], context), chunk_of(key).fd
    if fd < 0:
        return errno.EAGAIN
    if not segment.has_tried:
        segment.has_tried = True
        cast(Engine, segment.engine).reserve(segment.length, address(segment.address))
    error: cython.int = errno.EBUSY
    if segment.address == NULL:
        error = open_allocation(segment.engine, key, addr)
    elif is_vacant(segment, key):
        addr[0] = segment.address + (key.base - segment.base)
        error = error_in(cast(Engine, segment.engine).map_chunk(fd, addr[0], key.length))
    segment.users += not error
    return error


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_vacant(segment: pointer[Segment], key: pointer[Key]) -> bint:
    if key.base >= segment.closing_end or key.base + key.length <= segment.closing_start:
        return True
    releasing.settle()
    return releasing.has_reached(segment.ticket)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_chunk(context: p_void, key: pointer[Key], addr: p_char) -> cython.void:
    segment = cast(pointer[Segment], context)
    if segment.address == NULL:
        close_allocation(segment.engine, key, addr)
    else:
        if releasing.has_reached(segment.ticket):
            segment.closing_start, segment.closing_end = key.base, key.base
        segment.closing_start = min(segment.closing_start, key.base)
        segment.closing_end = max(segment.closing_end, key.base + key.length)
        cast(Engine, segment.engine).unmap_chunk(addr, key.length)
        segment.ticket = releasing.ticket()
    release_segment(segment)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def open_allocation(engine: p_void, key: pointer[Key], addr: pointer[p_char]) -> cython.int:
    fd: cython.int = -1 if key.handle_size else chunk_of(key).fd
    if fd < 0 and not key.handle_size:
        return errno.EAGAIN
    return error_in(cast(Engine, engine).open(key.handle, key.handle_size, fd, key.length, addr))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def close_allocation(engine: p_void, key: pointer[Key], addr: p_char) -> cython.void:
    cast(Engine, engine).close(addr, key.length, key.handle_size == 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def error_in(outcome: Outcome) -> cython.int:
    if outcome.call == NULL:
        return 0
    if outcome.meaning == IS_MAPPED:
        return mappings.ALREADY_MAPPED
    return errno.ENOMEM if outcome.meaning == NO_DEVICE_MEMORY else errno.EIO
