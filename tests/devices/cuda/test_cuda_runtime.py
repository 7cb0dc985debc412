"""Starting the driver, naming devices, and what a fork and an exit do."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.cuda_user import User, ok
from support.doubles import FOLDER, Double, isolated
from support.peers import PATIENCE, Child

from pinwire import PinwireError, UnavailableError
from pinwire._devices.cuda import driver
from pinwire._devices.cuda.runtime import load
from pinwire._memory.device.backends import backend_for
from pinwire.memory import open_domain


@isolated
def test_a_missing_library_is_named():
    driver.SONAME = "libcuda-absent.so.1"
    with pytest.raises(UnavailableError, match=r"cannot load libcuda-absent\.so\.1"):
        open_domain("cuda")


@pytest.mark.parametrize(
    ("variant", "switches", "reason"),
    [
        ("cuda-no-ipc", {}, "lacks the symbol cuIpcOpenMemHandle_v2"),
        ("", {"devices": 0}, "finds no device.*CUDA_ERROR_NO_DEVICE"),
        ("", {"devices": 0, "init_without_devices": 1}, "finds no device"),
        ("", {"devices": 1}, "there is no cuda:1"),
    ],
)
@isolated
def test_an_unusable_driver_says_why(variant, switches, reason):
    Double("cuda", variant, **switches)
    with pytest.raises(UnavailableError, match=reason):
        open_domain("cuda:1")


@isolated
def test_identity_follows_the_device_and_makes_no_context():
    double = Double("cuda", first_device=3)
    runtime = load()
    assert (runtime.count, runtime.version[:3]) == (2, "13.")
    uuids = [bytes(ok(cu.cuDeviceGetUuid(number)).bytes) for number in (0, 1)]
    assert [runtime.identity(0), runtime.identity(1)] == uuids
    assert [uuid[-1] for uuid in uuids] == [3, 4]
    assert runtime.device_of(id(runtime)) is None
    assert double.count("contexts") == 0


@isolated
def test_the_callers_context_stays_current():
    Double("cuda")
    other = User(1)
    ok(cu.cuCtxSetCurrent(other.context))
    with open_domain("cuda:0") as domain, domain.register(data := np.ones(9, np.uint8)):
        domain.copy(tensor := domain.allocate(9), data)
        backend_for("cuda:0").wait_for_stream(1, PATIENCE)
    assert load().device_of(tensor.address) == 0
    del tensor
    assert int(ok(cu.cuCtxPopCurrent())) == int(other.context)
    assert not int(ok(cu.cuCtxGetCurrent()))


@isolated
def test_errors_carry_the_call_and_the_vendors_text():
    double, backend = Double("cuda"), backend_for("cuda:1")
    for code, kind, text in [
        (2, MemoryError, r"out of memory \(CUDA_ERROR_OUT_OF_MEMORY\)"),
        (700, PinwireError, "an illegal memory access"),
        (12345, PinwireError, "status 12345"),
    ]:
        double.fail("cuMemAlloc_v2", code)
        with pytest.raises(kind, match=f"cuMemAlloc_v2 failed on cuda:1: {text}"):
            backend.allocate(1)


@isolated
def test_a_forked_child_raises_and_never_calls_the_driver(new_engine):
    double, engine, domain = Double("cuda"), new_engine(), open_domain("cuda")
    backend, data = engine.backend, np.ones(9, np.uint8)
    address, owner = backend.allocate(9)
    allocation, held = backend.find(address), [owner, domain.register(data), new_engine()]
    backend.export_ipc(allocation)
    del owner

    def child():
        calls = double.count("calls")
        for use in (
            lambda: open_domain("cuda"),
            lambda: open_domain("cuda:1"),
            lambda: domain.allocate(9),
            lambda: backend.copy(address, data.ctypes.data, 9),
            lambda: backend.pin(4096, 4096),
            lambda: backend.export_ipc(allocation),
            lambda: backend.wait_for_stream(1, 0),
            lambda: engine.read(address, 9),
            backend.new_engine,
        ):
            with pytest.raises(UnavailableError, match="forked"):
                use()
        assert not engine.is_current(allocation)
        held.clear()
        domain.close()
        assert double.count("calls") == calls

    Child(child).finish()
    assert engine.is_current(allocation)


@isolated
def test_a_child_of_a_program_that_started_cuda_is_told_so():
    Double("cuda")
    User()

    def child():
        with pytest.raises(UnavailableError, match="spawn or forkserver"):
            load()

    Child(child).finish()


def test_a_program_finds_the_library_by_its_soname_and_exits_quietly():
    program = """
from pinwire.memory import open_domain
assert "libcuda" not in open("/proc/self/maps").read()
domain = open_domain("cuda")
tensor, large, region = domain.allocate(2), domain.allocate(1 << 30), domain.register(bytearray(9))
domain.copy(tensor, b"ok")
print(tensor.numpy().tobytes().decode())
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(FOLDER)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ok\n", b"")
