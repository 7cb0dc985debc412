"""An error at each driver call in turn."""

import gc
import itertools
import mmap
import os
from contextlib import ExitStack

import numpy as np
from cuda.bindings import driver as cu
from support.cuda_user import User, ok
from support.doubles import Double, isolated
from support.peers import PATIENCE

from pinwire import PinwireError
from pinwire._devices.cuda.driver import SIGNATURES
from pinwire._devices.cuda.runtime import load

MIB, PAGE = 1 << 20, mmap.PAGESIZE
# When one of these fails, it is tried again or done without.
DISPENSABLE = (
    *("cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"),
    *("cuStreamIsCapturing", "cuStreamQuery"),  # before a release, or the loading of the kernel
    "cuMemHostAlloc",  # for the kernel's table
)
# Other tests reach these, which need a busy stream, an older driver or a new process.
UNUSED = {"cuEventRecord", "cuStreamGetCtx", "cuStreamWaitEvent", "cuCtxSynchronize"}
UNUSED |= {"cuModuleLoadData", "cuModuleGetFunction"}
# What gives a resource back cannot raise, and when it fails the resource stays.
RELEASES = {
    "cuMemFree_v2": {"allocations", "bytes"},
    "cuMemFreeHost": {"pins"},
    "cuMemHostUnregister": {"pins"},
    "cuStreamDestroy_v2": {"streams"},
    "cuEventDestroy_v2": {"events"},
    "cuIpcCloseMemHandle": {"mappings"},
    "cuMemRelease": {"handles"},
    "cuMemUnmap": {"mappings", "reservations"},
    "cuMemAddressFree": {"reservations"},
}


def use_everything(new_engine, chunk, shared, kept):
    """Returns whether the bytes were right."""
    runtime = load()
    backend = runtime.open(0)
    runtime.identity(0)
    assert runtime.is_in_use(0) and backend.free_memory()
    host = np.frombuffer(mmap.mmap(-1, 3 * PAGE), np.uint8)
    kept.append(host)  # a pin that could not be undone must not meet new memory
    host[:9], start = 7, host.ctypes.data
    address, _owner = backend.allocate(PAGE)
    with ExitStack() as undo:
        undo.callback(backend.unpin, backend.pin(start + PAGE, PAGE))
        undo.callback(backend.unpin, backend.pin(start, 3 * PAGE))
        backend.copy(address, start, PAGE)
        backend.wait_for_stream(1, PATIENCE)
        backend.wait_for_stream(None, None)
        os.close(backend.export_dmabuf(address, PAGE)[0])
        assert backend.export_ipc(backend.find(address))
        found = backend.find(chunk)
        assert backend.export_ipc(found) == b""
        engine = new_engine()
        undo.callback(os.close, fd := engine.export_descriptor(found))
        undo.callback(engine.close, engine.open(b"", 2 * MIB, fd), 2 * MIB, True)
        undo.callback(engine.close, mapped := engine.open(*shared), 9)
        undo.callback(engine.finish)
        engine.copy("within", address + 9, mapped, 9)
        engine.copy("up", address + 18, start, 1, 2, 1, 2)
        for offset in range(20, 30):  # enough for the kernel
            engine.copy("within", address + offset, mapped + 1, 1)
        engine.finish()
        return engine.read(address, 30) == b"\7" * 9 + b"the peers\7\7" + b"h" * 10


@isolated
def test_each_failure_raises_and_leaks_nothing(new_engine, new_peer, holdings):
    peer = new_peer()
    double, user = Double("cuda"), User()
    peer.write(theirs := peer.allocate(9), b"the peers")
    arguments = new_engine, user.allocate_vmm(1, 2 * MIB), peer.share(theirs)
    assert use_everything(*arguments, [])
    hits, kept = [], []
    for nth in itertools.count(1):
        gc.collect(0)  # a back end and its engine refer to each other
        before, raised = holdings(double), None
        double.fail(None, 999, nth)
        try:
            assert use_everything(*arguments, kept)
        except PinwireError as error:
            raised = str(error)
        gc.collect(0)
        hits.append(call := double.failed())
        double.fail(None, 0, 0)
        if call is None:
            break
        left = {name for name, count in holdings(double).items() if count != before[name]}
        if raised:
            assert call in raised and "unknown error" in raised and not left, (nth, call, left)
        elif call != "cuCtxPushCurrent_v2":  # that of a release, which it then stops
            assert call in (*RELEASES, *DISPENSABLE), (nth, call)
            assert left == RELEASES.get(call, set()), (nth, call)
        assert not int(ok(cu.cuCtxGetCurrent()))
        # A copy that had outlasted its buffers would run now, and be a violation.
        new_engine().backend.wait_for_stream(None, None)
    assert set(SIGNATURES) - set(hits) == {"cuGetErrorName", "cuGetErrorString", *UNUSED}
    peer.end()
