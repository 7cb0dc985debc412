"""The driver's functions for compiled code, and the context switching around each call."""

# ruff: noqa: F821 - `cu` is declared in the .pxd

import cython
from cython import NULL, address, bint, cast, p_int, p_void, pointer
from cython.cimports.pinwire._devices.cuda.calls import (
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_OUT_OF_MEMORY,
)
from cython.cimports.pinwire._devices.engine import NO_DEVICE_MEMORY, Outcome, outcome_of
from cython.cimports.pinwire._devices.functions import store_addresses
from cython.cimports.pinwire._linux import fork

CALLS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxSynchronize",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuStreamDestroy_v2",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpy2DAsync_v2",
    "cuMemGetAddressRange_v2",
    "cuPointerGetAttributes",
    "cuIpcOpenMemHandle_v2",
    "cuIpcCloseMemHandle",
    "cuMemRetainAllocationHandle",
    "cuMemRelease",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
    "cuThreadExchangeStreamCaptureMode",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamGetCtx",
    "cuStreamWaitEvent",
    "cuEventCreate",
    "cuEventRecord",
    "cuCtxRecordEvent",
    "cuEventQuery",
    "cuEventDestroy_v2",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuLaunchKernel",
)


def bind(addresses: dict) -> None:
    """Stores the function addresses of a driver that has just been started."""
    global generation
    store_addresses(cast(pointer[p_void], address(cu)), CALLS, addresses)
    generation = fork.generation


def status(call: cython.p_const_char, code: cython.int) -> Outcome:
    outcome = outcome_of(call, code)
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        outcome.meaning = NO_DEVICE_MEMORY
    return outcome


def enter(context: p_void, mode: p_int) -> Outcome:
    """Makes the context current. If that succeeds, the caller must call `leave(mode)`.

    It also puts the thread in the relaxed capture mode. Otherwise a wait, a query or an allocation
    would fail while another thread captures a graph, and would invalidate that capture.
    """
    if generation != fork.generation:
        return status("cuCtxPushCurrent_v2", CUDA_ERROR_NOT_INITIALIZED)
    code = cu.cuCtxPushCurrent_v2(context)
    if code:
        return status("cuCtxPushCurrent_v2", code)
    mode[0] = CU_STREAM_CAPTURE_MODE_RELAXED
    code = cu.cuThreadExchangeStreamCaptureMode(mode)
    if code:
        pop()
    return status("cuThreadExchangeStreamCaptureMode", code)


def enter_to_release(context: p_void, mode: p_int) -> bint:
    """Like `enter`, but tries twice, since a failure here would silently leak the resource."""
    return not enter(context, mode).code or not enter(context, mode).code


def leave(mode: cython.int) -> cython.void:
    if cu.cuThreadExchangeStreamCaptureMode(address(mode)):
        cu.cuThreadExchangeStreamCaptureMode(address(mode))
    pop()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def pop() -> cython.void:
    """Pops our context. It tries twice, or the application's next calls would run in it."""
    popped: p_void = NULL
    if cu.cuCtxPopCurrent_v2(address(popped)):
        cu.cuCtxPopCurrent_v2(address(popped))
