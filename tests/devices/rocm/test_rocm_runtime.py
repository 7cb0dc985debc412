"""Loading the runtime, and what each of its failures does."""

import ctypes
import gc
import itertools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.doubles import FOLDER, Double, isolated
from support.peers import PATIENCE, Child
from support.rocm_engine import UPLOAD, Engine
from support.rocm_user import User

from pinwire import PinwireError, UnavailableError
from pinwire._devices import releasing
from pinwire._devices.rocm import hsa
from pinwire._devices.rocm.runtime import load
from pinwire.memory import open_domain

GAUGES = ("allocations", "pins", "mappings", "descriptors", "signals", "queued", "events")


def run(program, *libraries):
    path = os.pathsep.join(map(str, libraries))
    command = [sys.executable, "-c", f"from pinwire.memory import open_domain\n{program}"]
    environment = os.environ | {"LD_LIBRARY_PATH": path}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def test_amds_own_library_without_a_gpu():
    unpacked = FOLDER.parent / "rocm"
    (library,) = unpacked.glob("usr/lib/*/libhsa-runtime64.so.1")
    program = f"""
import os; os.environ["ROCR_VISIBLE_DEVICES"] = "-1"
try: open_domain("rocm")
finally: assert {str(library.resolve())!r} in open("/proc/self/maps").read()"""
    last = run(program, library.parent).stderr.splitlines()[-1]
    assert "UnavailableError" in last
    if Path("/dev/kfd").exists():
        assert "GPU" in last
    else:
        assert "no AMD GPU or driver" in last and "HSA_STATUS_ERROR_OUT_OF_RESOURCES" in last


def test_a_program_finds_the_library_by_its_soname_and_exits_cleanly():
    program = """
import ctypes
domain = open_domain("rocm:1")
tensor, region = domain.allocate(3), domain.register(bytearray(9))
domain.copy(tensor, b"abc")
print(tensor.numpy().tobytes().decode())
# A free that comes after the interpreter has gone, and is reported to pinwire.
tensor._array.backend.find(tensor.address)
free = ctypes.CDLL("libhsa-runtime64.so.1").hsa_amd_memory_pool_free
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
ctypes.CDLL(None).__cxa_atexit(free, ctypes.c_void_p(tensor.address), None)"""
    done = run(program, FOLDER)
    assert (done.returncode, done.stdout, done.stderr) == (0, "abc\n", "")


@isolated
def test_a_missing_library():
    hsa.SONAME, hsa.loaded_library = "libhsa-absent.so.1", lambda prefix: None
    with pytest.raises(UnavailableError, match=r"cannot load.*libhsa-absent.so.1.*No such file"):
        open_domain("rocm")


@pytest.mark.parametrize(
    ("variant", "switches", "device", "words"),
    [
        ("rocm-no-ipc", {}, "rocm", "lacks the symbol hsa_amd_ipc_memory_create"),
        ("", {"devices": 0}, "rocm", "no GPU devices"),
        ("", {"no_driver": True}, "rocm", "no AMD GPU or driver"),
        ("", {}, "rocm:2", "sees 2"),
    ],
)
@isolated
def test_says_why_it_is_unavailable(variant, switches, device, words):
    double = Double("rocm", variant, **switches)
    with pytest.raises(UnavailableError, match=words):
        open_domain(device)
    assert double.count("inits") == (device == "rocm:2")


@isolated
def test_a_runtime_that_a_framework_started_before_a_fork():
    Double("rocm")
    User().allocate(1)

    def child():
        with pytest.raises(UnavailableError, match="forked"):
            open_domain("rocm")

    Child(child).finish()


@isolated
def test_uses_the_copy_that_a_framework_has_loaded(tmp_path):
    data = (FOLDER / hsa.SONAME).read_bytes().replace(b"runtime64.so.1", b"runtime64-1a.s")
    (tmp_path / "libhsa-runtime64-1a.s").write_bytes(data)
    bundled = ctypes.CDLL(tmp_path / "libhsa-runtime64-1a.s")
    shutil.rmtree(tmp_path)
    assert load().count == 2 and bundled.double_count(b"inits") == 1


@pytest.mark.parametrize("no_uuid", [False, True])
@isolated
def test_an_identity_follows_the_gpu_and_not_its_number(no_uuid):
    double = Double("rocm", no_uuid=no_uuid)
    before = load()
    double.library.hsa_shut_down()
    double.set(first_device=1)
    after = load()
    assert before.identity(1) == after.identity(0) != before.identity(0)
    assert len(after.identity(0)) == 16


@isolated
def test_a_failure_of_each_call_at_the_start():
    double = Double("rocm")
    for nth in itertools.count(1):
        double.fail(None, 0x1000, nth)
        try:
            load()
        except UnavailableError as error:
            assert double.failed() in str(error) and "Something went wrong" in str(error)
            assert double.count("inits") == 0
        else:
            assert double.failed() is None and nth > 20
            break


def use_everything(stream):
    with open_domain("rocm:0", cache="no") as domain:
        tensor, engine = domain.allocate(64), Engine()
        domain.copy(tensor, bytes(range(64)))
        domain.register(np.zeros(8)).close()
        domain.register(tensor).export_dmabuf()
        assert engine.backend.export_ipc(engine.backend.find(tensor.address))
        engine.backend.wait_for_stream(stream, PATIENCE)
        engine.bounced[:2] = 7
        engine.copy(UPLOAD, tensor.address, engine.bounce, 1, 2, 2, 1)
        engine.finish()
        assert engine.read(tensor.address, 4) == bytes([7, 1, 7, 3])


# These only release something or are tried twice, so their failure need not reach the caller.
HARMLESS = (
    *("hsa_signal_destroy", "hsa_amd_memory_unlock", "hipEventDestroy", "hipFree"),
    *("hipThreadExchangeStreamCaptureMode", "hipGetLastError", "hsa_amd_pointer_info"),
    *("hsa_amd_signal_create", "hsa_amd_memory_async_batch_copy"),  # a batch is then split up
)


@isolated
def test_a_failure_of_each_call_in_use():
    double, hit, warnings = Double("rocm"), set(), []
    stream = User().new_stream()
    logging.getLogger("pinwire").addFilter(warnings.append)
    sys.unraisablehook = lambda failure: warnings.append(str(failure.exc_value))
    gc.freeze()
    use_everything(stream)
    releasing.settle()
    for nth in itertools.count(1):
        warnings.clear()
        double.fail(None, 0x1004, nth)
        try:
            use_everything(stream)
        except PinwireError as error:
            told = str(error)
        else:
            told = ""
        gc.collect()
        releasing.settle()
        if not (call := double.failed()):
            break
        hit.add(call)
        told += "".join(each if isinstance(each, str) else each.getMessage() for each in warnings)
        if call.endswith(("scacquire", "screlease")):
            assert "signal reported an error" in told
        elif told or call not in HARMLESS:
            assert call in told
        assert not any(map(double.count, GAUGES)), call
    assert {"hsa_amd_memory_async_copy", "hsa_amd_ipc_memory_create", "hipEventQuery"} <= hit
