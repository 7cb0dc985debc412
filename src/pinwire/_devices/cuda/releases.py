"""The driver calls that `releasing` makes on its thread.

Each waits for all the work on the device, and meanwhile the driver lets no other thread of the
process queue more. So each is postponed while the default stream is busy.
"""

import cython
from cython import NULL, address, bint, cast, p_char, p_int, p_void
from cython.cimports.libc.stdint import uint64_t, uintptr_t
from cython.cimports.pinwire._devices import releasing
from cython.cimports.pinwire._devices.cuda import calls, streams
from cython.cimports.pinwire._devices.cuda.calls import cu, leave
from cython.cimports.pinwire._devices.cuda.releases import NAP
from cython.cimports.pinwire._linux.atomics import load, store
from cython.cimports.pinwire._linux.syscalls import now
from cython.cimports.posix.mman import munmap
from cython.cimports.posix.unistd import usleep


def close_handle(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    mode: cython.int = 0
    if enter_when_idle(context, address(mode)):
        cu.cuIpcCloseMemHandle(cast(uint64_t, base))
        leave(mode)


def unmap_chunk(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    mode: cython.int = 0
    if enter_when_idle(context, address(mode)):
        cu.cuMemUnmap(cast(uint64_t, base), length)
        leave(mode)


def free_addresses(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    mode: cython.int = 0
    if enter_when_idle(context, address(mode)):
        cu.cuMemAddressFree(cast(uint64_t, base), length)
        leave(mode)


def unpin_and_unmap(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    """Unpins and unmaps host memory.

    If unpinning fails the mapping stays, since the stale pin would misdirect copies of whatever was
    mapped there next.
    """
    mode: cython.int = 0
    if enter_when_idle(context, address(mode)):
        if not cu.cuMemHostUnregister(base):
            munmap(base, length)
        leave(mode)


def free_host(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    mode: cython.int = 0
    if enter_when_idle(context, address(mode)):
        cu.cuMemFreeHost(base)
        leave(mode)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def enter_when_idle(context: p_void, mode: p_int) -> bint:
    """Enters the context, and waits for the default stream.

    Returns False if the call must be skipped. Otherwise the caller must call `leave(mode)`.
    """
    if not calls.enter_to_release(context, mode):
        return False
    await_default_stream(context)
    if not load(address(releasing.exiting)):
        return True
    leave(mode[0])
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def await_default_stream(context: p_void) -> cython.void:
    """Waits until the default stream is idle or, after a timeout, until it has made progress.

    A stream that is never idle must not hold the memory for ever. But a stalled stream may be
    waiting for a peer, which in turn waits for a copy that the release would block.
    """
    legacy = cast(p_void, cast(uintptr_t, streams.LEGACY))
    event: p_void = NULL
    idle: bint = False
    while not load(address(releasing.exiting)):
        if streams.query_stream(legacy, address(idle)).code or idle:
            break
        store(address(releasing.postponed), 1)
        if event != NULL:
            if cu.cuEventQuery(event) != calls.CUDA_ERROR_NOT_READY:
                break
        elif now() > releasing.started_at + releasing.TIMEOUT:  # noqa: SIM102
            if streams.record_on(legacy, context, address(event)).code:
                break
        usleep(NAP if event == NULL else 10 * NAP)
    store(address(releasing.postponed), 0)
    if event != NULL:
        cu.cuEventDestroy_v2(event)
