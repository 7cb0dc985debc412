"""Loading libnrt, starting it, and leaving it alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.doubles import FOLDER, Double, isolated
from support.neuron_user import User
from support.peers import PATIENCE, Child

from pinwire import PinwireError, UnavailableError
from pinwire._devices.neuron import library
from pinwire._memory.device.backends import runtime_for
from pinwire.memory import open_domain


def is_mapped():
    return "libnrt.so.1" in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("build", "version"), [("", "2.30.1.0"), ("neuron-no-dmabuf", "unknown")])
@isolated
def test_only_the_first_allocation_initialises(build, version):
    double = Double("neuron", build, devices=8)
    os.environ["NEURON_RT_VISIBLE_CORES"] = "2-4"
    runtime, domain = runtime_for("neuron"), open_domain("neuron:2")
    runtime.open(0).new_engine()
    domain.register(bytearray(8)).close()
    domain.allocate(0)
    assert (runtime.version, runtime.count, double.count("nrt_init")) == (version, 3, 0)
    with pytest.raises(UnavailableError, match="sees 3"):
        open_domain("neuron:3")
    Child(domain.allocate, 8).finish()  # so a child may still start it
    tensors = [domain.allocate(8), domain.allocate(8)]
    assert runtime.device_of(tensors[1].address) == 2
    assert double.count("nrt_init") == 1


@isolated
def test_the_applications_runtime_is_neither_opened_again_nor_closed():
    double, user = Double("neuron"), User()
    address = user.allocate(4)
    with open_domain("neuron") as domain:
        domain.allocate(8)
    user.write(address, b"mine")
    assert user.read(address, 4) == b"mine"
    assert (double.count("nrt_init"), double.count("nrt_close")) == (1, 0)


@isolated
def test_a_runtime_that_the_application_closed_stays_closed():
    double, domain = Double("neuron"), open_domain("neuron")
    tensor = domain.allocate(8)
    double.library.nrt_close()
    for use in tensor.numpy, lambda: domain.allocate(8), domain.register(tensor).export_dmabuf:
        with pytest.raises(PinwireError, match=r"NRT_CLOSED \(14\).*has called nrt_close"):
            use()
    assert double.count("nrt_init") == 1


@isolated
def test_cores_that_another_process_holds_are_unavailable_until_it_ends():
    Double("neuron", machine=os.getpid())
    domain, (held, hold), (ended, end) = open_domain("neuron"), os.pipe(), os.pipe()

    def rival():
        os.close(end)
        os.environ["NEURON_RT_VISIBLE_CORES"] = "1"
        User().allocate(8)
        os.write(hold, b"!")
        os.read(ended, 1)

    def neighbour():
        os.environ["NEURON_RT_NUM_CORES"] = "1"
        domain.allocate(8)

    child = Child(rival)
    os.close(hold)
    assert os.read(held, 1)
    Child(neighbour).finish()
    with pytest.raises(UnavailableError, match=r"nrt_init failed .* NEURON_RT_VISIBLE_CORES"):
        domain.allocate(8)
    os.close(end)
    child.finish()
    assert domain.allocate(8).nbytes == 8


@pytest.mark.parametrize(
    ("build", "devices", "words"),
    [
        ("nowhere", 2, "cannot load the Neuron library"),
        ("neuron-incomplete", 2, "lacks the symbol nrt_tensor_copy"),
        ("", 0, "zero cores"),
    ],
)
@isolated
def test_a_library_of_no_use_says_why_and_is_unloaded(build, devices, words):
    library.SONAME = str(FOLDER / build / library.SONAME)
    os.environ["DOUBLE_DEVICES"] = str(devices)
    with pytest.raises(UnavailableError, match=words):
        open_domain("neuron")
    assert not is_mapped()
    library.SONAME, os.environ["DOUBLE_DEVICES"] = str(FOLDER / "libnrt.so.1"), "1"
    assert runtime_for("neuron").count == 1
    assert is_mapped()


@isolated
def test_a_failed_count_means_no_device_and_a_failed_version_does_not():
    double = Double("neuron")
    double.fail("nrt_get_visible_vnc_count", 6)
    with pytest.raises(UnavailableError, match=r"no Neuron device: .*_count .*NRT_HW_ERROR \(6\)"):
        runtime_for("neuron")
    double.fail("nrt_get_version", 1)
    assert runtime_for("neuron").version == "unknown"


def test_a_program_finds_the_library_by_name_and_exits_during_a_copy():
    program = """if True:
        import threading
        from pinwire.memory import open_domain
        tensors = [open_domain("neuron").allocate("1MiB") for _ in range(2)]
        def read(tensor):
            while True:
                tensor.numpy()
        threading.Thread(target=read, args=tensors[:1], daemon=True).start()
        print(tensors[1][:2].numpy())
    """
    variables = {**os.environ, "LD_LIBRARY_PATH": str(FOLDER)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"[165 165]\n", b"")
