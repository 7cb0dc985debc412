"""What HIP knows and HSA cannot see: the work on the user's streams, and managed memory."""

import cython
from cython import NULL, address, bint, cast, p_char, p_const_char, p_void, pointer, size_t
from cython.cimports.libc.stdint import intptr_t, uint64_t
from cython.cimports.pinwire._devices import device_wait, releasing
from cython.cimports.pinwire._devices.engine import Event, Outcome, Release, outcome_of
from cython.cimports.pinwire._devices.functions import store_addresses
from cython.cimports.pinwire._devices.rocm.calls import hsa, is_inherited
from cython.cimports.pinwire._devices.rocm.streams import (
    ERROR_NOT_READY,
    ERROR_STREAM_CAPTURE_UNSUPPORTED,
    EVENT_DISABLE_TIMING,
    POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    POINTER_ATTRIBUTE_IS_MANAGED,
    STREAM_CAPTURE_MODE_RELAXED,
    Calls,
    Managed,
    Saved,
)

CALLS = (
    "hipGetLastError",
    "hipGetDevice",
    "hipSetDevice",
    "hipThreadExchangeStreamCaptureMode",
    "hipDeviceSynchronize",
    "hipStreamIsCapturing",
    "hipStreamWaitEvent",
    "hipEventCreateWithFlags",
    "hipEventRecord",
    "hipEventQuery",
    "hipEventSynchronize",
    "hipEventDestroy",
    "hipFree",
    "hipPointerGetAttribute",
    "hipMemGetAddressRange",
)

hip = cython.declare(Calls)


@cython.final
@cython.cclass
class HipEvent(Event):
    def query(self, complete: pointer[bint]) -> Outcome:
        saved = cython.declare(Saved)
        outcome = enter(self.ordinal, address(saved))
        if not outcome.code:
            outcome = status("hipEventQuery", hip.hipEventQuery(self.handle))
            complete[0] = not outcome.code
            leave(self.ordinal, saved)
        return outcome_of(NULL, 0) if outcome.code == ERROR_NOT_READY else outcome

    def __dealloc__(self) -> None:
        if self.handle != NULL and not is_inherited():
            status("hipEventDestroy", hip.hipEventDestroy(self.handle))


@cython.final
@cython.cclass
class Fence:
    """Makes what HSA has copied to a device visible to HIP's kernels.

    A DMA engine writes past the GPU's caches, which HIP invalidates only after its own copies.
    An event on a private stream does that too, since it is an acquire at system scope.
    """

    def arm(self, ordinal: cython.int, stream: size_t) -> cython.void:
        self.ordinal, self.stream = ordinal, cast(p_void, stream)

    def acquire(self) -> Outcome:
        if self.stream == NULL:
            return outcome_of(NULL, 0)
        saved = cython.declare(Saved)
        event: p_void = NULL
        outcome = enter(self.ordinal, address(saved))
        if outcome.code:
            return outcome
        outcome = record_on(self.stream, address(event))
        if not outcome.code:
            outcome = status("hipEventSynchronize", hip.hipEventSynchronize(event))
            status("hipEventDestroy", hip.hipEventDestroy(event))
        leave(self.ordinal, saved)
        return outcome

    def wait(self, backend: object) -> None:
        with cython.nogil:
            outcome = self.acquire()
        if outcome.code:
            raise backend.error(outcome.call.decode(), outcome.code)


def bind(addresses: dict) -> None:
    store_addresses(cast(pointer[p_void], address(hip)), CALLS, addresses)


def run(backend: object, ordinal: cython.int, function: object, arguments: tuple) -> object:
    """Calls a function with the device current, and in the relaxed capture mode.

    `backend` is anything with a back end's method `error`.
    """
    saved = cython.declare(Saved)
    outcome = enter(ordinal, address(saved))
    if outcome.code:
        raise backend.error(outcome.call.decode(), outcome.code)
    try:
        return function(*arguments)
    finally:
        leave(ordinal, saved)


def record(backend: object, ordinal: cython.int, stream: object) -> object:
    """Returns an event for the work on a stream or, for None, on the device; or None if it is done.

    Even an idle stream gets an event, which releases its earlier work to HSA's copies.
    """
    if stream is None:
        return device_wait.start(backend, synchronize, cast(p_void, cast(intptr_t, ordinal)))
    handle = cast(p_void, cast(size_t, stream))
    event: HipEvent = HipEvent.__new__(HipEvent)
    event.ordinal = ordinal
    saved = cython.declare(Saved)
    outcome = enter(ordinal, address(saved))
    if not outcome.code:
        outcome = record_unless_captured(handle, address(event.handle))
        leave(ordinal, saved)
    if outcome.code:
        raise backend.error(outcome.call.decode(), outcome.code)
    return None if event.is_complete(backend) else event


def order(ordinal: cython.int, first: size_t, second: size_t) -> None:
    """Makes `second` wait for `first`, unless `first` is being captured and so is not running."""
    saved = cython.declare(Saved)
    event: p_void = NULL
    if enter(ordinal, address(saved)).code:
        return
    if not record_unless_captured(cast(p_void, first), address(event)).code:
        status("hipStreamWaitEvent", hip.hipStreamWaitEvent(cast(p_void, second), event, 0))
        status("hipEventDestroy", hip.hipEventDestroy(event))
    leave(ordinal, saved)


def find_managed(addr: size_t) -> tuple | None:
    """Returns the base, the length and the device's ordinal, if the address is managed memory."""
    found = cython.declare(Managed)
    if not describe_managed(cast(p_char, addr), address(found)):
        return None
    return cast(size_t, found.base), found.length, found.ordinal


def describe_managed(addr: p_char, found: pointer[Managed]) -> bint:
    if hip.hipPointerGetAttribute == NULL:  # HIP is not loaded
        return False
    is_managed: uint64_t = 0  # HIP writes a bool
    code = hip.hipPointerGetAttribute(address(is_managed), POINTER_ATTRIBUTE_IS_MANAGED, addr)
    if not code and is_managed:
        ordinal = address(found.ordinal)
        code = hip.hipPointerGetAttribute(ordinal, POINTER_ATTRIBUTE_DEVICE_ORDINAL, addr)
        code = code or hip.hipMemGetAddressRange(address(found.base), address(found.length), addr)
    return not status("hipPointerGetAttribute", code).code and is_managed != 0


def free_later(ordinal: cython.int, base: size_t, is_hips: bint) -> None:
    """Frees memory from HIP or from HSA, once the kernels that may be using it have ended."""
    release = Release(free_of_hsa, cast(p_void, cast(intptr_t, ordinal)))
    if is_hips:
        release.call = free_of_hip
    with cython.nogil:
        releasing.later(release, cast(p_char, base), 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_of_hip(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    mode: cython.int = STREAM_CAPTURE_MODE_RELAXED
    hip.hipThreadExchangeStreamCaptureMode(address(mode))
    hip.hipFree(base)  # which waits for the memory's own device, whichever is current
    hip.hipThreadExchangeStreamCaptureMode(address(mode))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_of_hsa(context: p_void, base: p_char, length: uint64_t) -> cython.void:
    synchronize(context)
    hsa.amd_memory_pool_free(base)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def synchronize(context: p_void) -> Outcome:
    saved = cython.declare(Saved)
    ordinal = cast(cython.int, cast(intptr_t, context))
    outcome = enter(ordinal, address(saved))
    if not outcome.code:
        outcome = status("hipDeviceSynchronize", hip.hipDeviceSynchronize())
        leave(ordinal, saved)
    return outcome


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_unless_captured(stream: p_void, event: pointer[p_void]) -> Outcome:
    """Fails for a stream that is being captured, where the event would be part of the graph."""
    capturing: cython.int = 0
    code = hip.hipStreamIsCapturing(stream, address(capturing))
    if code:
        return status("hipStreamIsCapturing", code)
    if capturing:
        return outcome_of("hipEventRecord", ERROR_STREAM_CAPTURE_UNSUPPORTED)
    return record_on(stream, event)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_on(stream: p_void, event: pointer[p_void]) -> Outcome:
    made: p_void = NULL
    code = hip.hipEventCreateWithFlags(address(made), EVENT_DISABLE_TIMING)
    if code:
        return status("hipEventCreateWithFlags", code)
    outcome = status("hipEventRecord", hip.hipEventRecord(made, stream))
    if outcome.code:
        hip.hipEventDestroy(made)
    else:
        event[0] = made
    return outcome


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def enter(ordinal: cython.int, saved: pointer[Saved]) -> Outcome:
    """Makes the device current. If that succeeds, the caller must call `leave`.

    It also puts the thread in the relaxed capture mode, for the same reason as on CUDA.
    """
    if is_inherited():
        return outcome_of("a call in a forked child", -1)
    outcome = status("hipGetDevice", hip.hipGetDevice(address(saved.ordinal)))
    if not outcome.code and saved.ordinal != ordinal:
        outcome = status("hipSetDevice", hip.hipSetDevice(ordinal))
    if outcome.code:
        return outcome
    saved.mode = STREAM_CAPTURE_MODE_RELAXED
    code = hip.hipThreadExchangeStreamCaptureMode(address(saved.mode))
    if code and saved.ordinal != ordinal:
        hip.hipSetDevice(saved.ordinal)
    return status("hipThreadExchangeStreamCaptureMode", code)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def leave(ordinal: cython.int, saved: Saved) -> cython.void:
    """Restores the thread's settings. It tries twice, or the user's next calls would use ours."""
    if hip.hipThreadExchangeStreamCaptureMode(address(saved.mode)):
        hip.hipThreadExchangeStreamCaptureMode(address(saved.mode))
    if saved.ordinal != ordinal and hip.hipSetDevice(saved.ordinal):
        hip.hipSetDevice(saved.ordinal)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def status(call: p_const_char, code: cython.int) -> Outcome:
    if code:
        hip.hipGetLastError()  # clear it, or the user's next check would see it
    return outcome_of(call, code)
