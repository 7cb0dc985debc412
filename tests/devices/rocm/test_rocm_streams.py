"""Waiting for the user's HIP streams."""

import ctypes
import shutil
import signal

import pytest
from support.doubles import FOLDER, Double, isolated, stalled
from support.peers import PATIENCE, eventually
from support.rocm_user import User
from support.stage import within

from pinwire import PinwireError, UnavailableError
from pinwire._devices.rocm.hip import match_devices
from pinwire._devices.rocm.libraries import loaded_library
from pinwire._memory.device.backends import backend_for


def filled_later(user, stream):
    address = user.allocate(4)
    user.write(address, b"old!")
    user.fill_later(address, ord("n"), 4, stream)
    return address


def seen_by(backend, address):
    data = ctypes.create_string_buffer(4)
    backend.copy(ctypes.addressof(data), address, 4)
    return data.raw


@isolated
def test_hip_is_used_once_it_is_there_and_is_never_loaded():
    Double("rocm", hip_hidden=1)
    backend = backend_for("rocm:1")
    backend.wait_for_stream(None, None)
    assert backend.dlpack_number == 1 and loaded_library(b"libamdhip64") is None
    User()
    assert backend.dlpack_number == 0
    hidden = backend_for("rocm:0")
    hidden.wait_for_stream(0, None)
    with pytest.raises(UnavailableError, match="HIP_VISIBLE_DEVICES"):
        _ = hidden.dlpack_number


@isolated
def test_waits_for_the_named_stream_alone():
    double, backend, user = Double("rocm"), backend_for("rocm:1"), User(1)
    streams = [0, user.new_stream(), user.new_stream()]
    places = [filled_later(user, stream) for stream in streams[::-1]][::-1]
    User(0)
    for count, stream in enumerate([-1, 0, streams[1], None]):
        backend.wait_for_stream(stream, 10)
        assert [seen_by(backend, at) for at in places] == [b"nnnn"] * count + [b"old!"] * (
            3 - count
        )
    current = ctypes.c_int(9)
    user.hip.hipGetDevice(ctypes.byref(current))
    assert (current.value, user.hip.hipGetLastError(), double.count("events")) == (0, 0, 0)


@isolated
def test_a_timeout_or_ctrl_c_ends_the_wait():
    double, backend, user = Double("rocm", stall=True), backend_for("rocm:0"), User()
    filled_later(user, stream := user.new_stream())
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError):
            backend.wait_for_stream(stream, timeout)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        backend.wait_for_stream(stream, 20)
    assert double.count("events") == 0


@isolated
def test_a_stream_that_is_being_captured_is_refused_without_harm():
    Double("rocm")
    backend, user = backend_for("rocm:0"), User()
    with user.capturing(stream := user.new_stream()), pytest.raises(PinwireError, match="captur"):
        backend.wait_for_stream(stream, 1)


@isolated
def test_dropping_memory_does_not_wait_for_a_busy_device():
    double, backend = Double("rocm"), backend_for("rocm:0")
    blocks = [backend.allocate(4)]  # from HSA, and the next from HIP
    user = User()
    blocks.append(backend.allocate(4))
    with stalled():
        for block in blocks:
            user.fill_later(block[0], 0, 4, user.new_stream())
        with within(5):
            del block, blocks
        assert double.count("allocations") == 2
    assert eventually(lambda: not double.count("allocations"), PATIENCE)


@isolated
def test_another_gpu_can_use_what_was_allocated():
    Double("rocm")
    other = User(1)
    address, _owner = backend_for("rocm:0").allocate(4)
    other.fill_later(address, ord("n"), 4, 0)
    assert other.read(address, 4) == b"nnnn"


@isolated
def test_wrong_streams():
    Double("rocm")
    backend, foreign = backend_for("rocm:0"), User(1).new_stream()
    for stream in (1, 2, -2, 2**64):
        with pytest.raises(ValueError, match="not a stream"):
            backend.wait_for_stream(stream, 1)
    for stream, call in ((foreign, "hipEventRecord"), (12345, "hipStreamIsCapturing")):
        with pytest.raises(PinwireError, match=f"{call} failed: no such handle"):
            backend.wait_for_stream(stream, 1)


@isolated
def test_hip_on_another_copy_of_the_runtime_is_refused(tmp_path):
    ctypes.CDLL(shutil.copy(FOLDER / "libhsa-runtime64.so.1", tmp_path))
    backend = backend_for("rocm:0")
    # As in a wheel, whose HIP links to a bundled runtime of another name.
    for name, copy in [("libhsa-runtime64.so.1", None), ("libamdhip64.so.6", "libamdhip64.so")]:
        data = (FOLDER / name).read_bytes().replace(b"runtime64.so.1", b"runtime64.so.9")
        (tmp_path / (copy or "libhsa-runtime64.so.9")).write_bytes(data)
    ctypes.CDLL(tmp_path / "libamdhip64.so")
    with pytest.raises(UnavailableError, match="import the framework before"):
        backend.wait_for_stream(None, None)


def test_devices_are_matched_by_pci_address_or_not_at_all():
    first, second, partition = "0000:1a:00.0", "0000:1b:00.3", "0000:1a:00.1"
    assert match_devices(["0000:1b:00.0", first], [first, second]) == {second: 0, first: 1}
    assert match_devices([partition], [first, partition]) == {partition: 0}
    for of_hip in ([first, first], ["0000:1c:00.0"]):
        with pytest.raises(UnavailableError, match="cannot tell"):
            match_devices(of_hip, [first, partition])
