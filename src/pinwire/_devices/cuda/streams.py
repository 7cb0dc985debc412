"""Follows the work that the user has queued on streams, without ever waiting for it."""

from __future__ import annotations

import cython
from cython import NULL, address, bint, cast, p_const_char, p_void, pointer
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.pinwire._devices import device_wait
from cython.cimports.pinwire._devices.cuda import calls
from cython.cimports.pinwire._devices.cuda.calls import cu, enter, leave, status
from cython.cimports.pinwire._devices.cuda.streams import LEGACY, PER_THREAD
from cython.cimports.pinwire._devices.engine import Event, Outcome
from cython.cimports.pinwire._linux import fork


@cython.final
@cython.cclass
class CudaEvent(Event):
    def query(self, complete: pointer[bint]) -> Outcome:
        mode: cython.int = 0
        outcome = enter(self.context, address(mode))
        if not outcome.code:
            outcome = answer("cuEventQuery", cu.cuEventQuery(self.handle), complete)
            leave(mode)
        return outcome

    def __dealloc__(self) -> None:
        if self.handle != NULL and calls.generation == fork.generation:
            cu.cuEventDestroy_v2(self.handle)  # this needs no current context


def record(backend: object, context: uintptr_t, stream: uintptr_t) -> object:
    """Returns an event for the stream's work, or None if it is idle. Stream 0 means all streams."""
    owner = cast(p_void, context)
    if not stream and cu.cuCtxRecordEvent == NULL:
        return device_wait.start(backend, synchronize, owner)
    handle: p_void = NULL
    outcome = record_unless_idle(cast(p_void, stream), address(owner), address(handle))
    if outcome.code:
        raise backend.error(outcome.call.decode(), outcome.code)
    if handle == NULL:
        return None
    event: CudaEvent = CudaEvent.__new__(CudaEvent)
    event.context, event.handle = owner, handle
    return event


def order(context: uintptr_t, first: uintptr_t, second: uintptr_t) -> None:
    """Makes `second` wait for `first`, unless `first` is being captured and so is not running."""
    owner = cast(p_void, context)
    event: p_void = NULL
    mode: cython.int = 0
    record_unless_idle(cast(p_void, first), address(owner), address(event))
    if event != NULL and not enter(owner, address(mode)).code:
        cu.cuStreamWaitEvent(cast(p_void, second), event, 0)
        cu.cuEventDestroy_v2(event)
        leave(mode)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def synchronize(context: p_void) -> Outcome:
    mode: cython.int = 0
    outcome = enter(context, address(mode))
    if not outcome.code:
        outcome = status("cuCtxSynchronize", cu.cuCtxSynchronize())
        leave(mode)
    return outcome


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_unless_idle(stream: p_void, context: pointer[p_void], event: pointer[p_void]) -> Outcome:
    """Records an event on the stream, unless it is idle.

    An event must belong to its stream's context, which is returned in `context`.
    """
    mode: cython.int = 0
    idle: bint = False
    outcome = enter(context[0], address(mode))
    if outcome.code:
        return outcome
    entered = context[0]
    if stream != NULL:
        outcome = query_stream(stream, address(idle))
    if not (outcome.code or idle) and cast(uintptr_t, stream) > PER_THREAD:
        outcome = status("cuStreamGetCtx", cu.cuStreamGetCtx(stream, context))
    if not outcome.code and context[0] != entered:
        leave(mode)
        outcome = enter(context[0], address(mode))
        if outcome.code:
            return outcome
    if not (outcome.code or idle):
        outcome = record_on(stream, context[0], event)
    if not outcome.code and stream == NULL:  # a whole context can be queried only through an event
        outcome = answer("cuEventQuery", cu.cuEventQuery(event[0]), address(idle))
        if outcome.code or idle:
            cu.cuEventDestroy_v2(event[0])
            event[0] = NULL
    leave(mode)
    return outcome


# The functions below must be called by a thread that has entered a context.


def record_on(stream: p_void, context: p_void, event: pointer[p_void]) -> Outcome:
    """Makes an event, and records it on the stream or, if that is NULL, on the whole context."""
    made: p_void = NULL
    code = cu.cuEventCreate(address(made), calls.CU_EVENT_DISABLE_TIMING)
    if code:
        return status("cuEventCreate", code)
    if stream == NULL:
        outcome = status("cuCtxRecordEvent", cu.cuCtxRecordEvent(context, made))
    else:
        outcome = status("cuEventRecord", cu.cuEventRecord(made, stream))
    if outcome.code:
        cu.cuEventDestroy_v2(made)
    else:
        event[0] = made
    return outcome


def query_stream(stream: p_void, idle: pointer[bint]) -> Outcome:
    """Finds whether a stream is idle. It fails during a capture, which a query would invalidate."""
    capturing: cython.int = 0
    code = cu.cuStreamIsCapturing(stream, address(capturing))
    if code:
        return status("cuStreamIsCapturing", code)
    if capturing:
        return status("cuStreamQuery", calls.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    return answer("cuStreamQuery", cu.cuStreamQuery(stream), idle)


def default_stream_is_idle() -> bint:
    """Approximates whether the device is idle, since querying all streams invalidates a capture."""
    idle: bint = False
    return not query_stream(cast(p_void, cast(uintptr_t, LEGACY)), address(idle)).code and idle


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def answer(call: p_const_char, code: cython.int, complete: pointer[bint]) -> Outcome:
    complete[0] = code == 0
    return status(call, 0 if code == calls.CUDA_ERROR_NOT_READY else code)
