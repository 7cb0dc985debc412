"""Neuron memory as users meet it."""

import errno
import os
import random
import threading

import numpy as np
import pytest
from support.doubles import Double, isolated
from support.neuron_user import User
from support.peers import Child
from support.seccomp import deny

from pinwire import PinwireError, UnavailableError
from pinwire._memory.device.backends import backend_for, runtime_for
from pinwire.memory import open_domain, query

BUILDS = ["", "neuron-dmabuf-v1", "neuron-no-dmabuf"]
DATA = np.random.default_rng(0).integers(256, size=5000, dtype=np.uint8)


def filled(device="neuron:0"):
    domain = open_domain(device)
    tensor = domain.allocate(DATA.size)
    domain.copy(tensor, DATA)
    return domain, tensor


@pytest.mark.parametrize("build", BUILDS)
@isolated
def test_bytes_go_to_any_core_across_it_and_back(build):
    double = Double("neuron", build, devices=3)
    domain, tensor = filled("neuron:2")
    near, far = domain.allocate(5000), open_domain("neuron:1").allocate(5000)
    domain.copy(near[7:107], tensor[900:1000])
    assert double.count("nrt_tensor_copy") == 1
    domain.copy(far, tensor)
    domain.copy(far[:60:3], DATA[:40:2])
    expected = DATA.copy()
    expected[:60:3] = DATA[:40:2]
    assert near[7:107].numpy().tobytes() == DATA[900:1000].tobytes()
    assert far[::-1].numpy().tobytes() == expected[::-1].tobytes()
    assert query(far.address + 4999) == ("neuron:1", far.address, 5000)
    assert query(far.address + 5000).device == "cpu"
    del tensor, near, far
    assert double.count("allocations") == 0


@isolated
def test_host_registration_calls_nothing_and_nothing_is_shared():
    double = Double("neuron")
    domain, tensor = filled()
    calls = double.count("calls")
    deny(errno.EPERM, "mlock", "mlock2")
    with domain.register(DATA[3:]) as region:
        assert domain.unpack_key(region.pack_key()).device_address == DATA.ctypes.data + 3
    backend = backend_for("neuron")
    assert backend.export_ipc(backend.find(tensor.address)) is None
    assert (domain.caps.ipc, runtime_for("neuron").identity(1)) == (False, bytes(16))
    assert double.count("calls") == calls


@isolated
def test_foreign_freed_and_overlong_ranges_are_refused_before_any_copy():
    double = Double("neuron")
    domain, tensor = filled()
    backend, host = backend_for("neuron"), np.zeros(6000, np.uint8)
    other_core, foreign = filled("neuron:1")[1], User().allocate(64)
    freed = domain.allocate(64).address
    copies = double.count("copies")
    for address, nbytes, words in [
        (foreign, 64, "only by its handle"),
        (freed, 64, "neither is in a live tensor"),
        (tensor.address + 1, 5000, "pass the end"),
        (other_core.address, 8, "is on neuron:1"),
    ]:
        for sides in (host.ctypes.data, address), (address, host.ctypes.data):
            with pytest.raises(ValueError, match=words):
                backend.copy(*sides, nbytes)
    assert backend.find(foreign) is runtime_for("neuron").device_of(foreign) is None
    assert double.count("copies") == copies


@isolated
def test_the_table_follows_many_allocations_and_reused_addresses():
    double = Double("neuron")
    backend, dice = backend_for("neuron"), random.Random(1)
    live, generations, addresses = [], set(), set()
    for _ in range(20_000):
        size = dice.choice([1, 4096, 5000])
        address, owner = backend.allocate(size)
        live.append((address, size, owner))
        generations.add(backend.find(address).generation)
        addresses.add(address)
        del owner
        if dice.random() < 0.3:
            assert backend.find(live.pop(dice.randrange(len(live)))[0]) is None
    assert len(addresses) < len(generations) == 20_000
    assert all(backend.find(base + size - 1)[:2] == (base, size) for base, size, _ in live)
    live.clear()
    assert double.count("allocations") == 0


@isolated
def test_a_shortage_is_a_memory_error_and_passes():
    Double("neuron", memory=8000)
    domain, tensor = filled()
    with pytest.raises(MemoryError, match=r"5000 bytes: nrt_tensor_allocate .*NRT_RESOURCE"):
        domain.allocate(5000)
    with pytest.raises(MemoryError):
        backend_for("neuron").allocate(2**64)
    del tensor
    assert domain.allocate(5000).nbytes == 5000


@pytest.mark.parametrize(
    "call",
    ["init", "tensor_allocate", "tensor_get_va", "tensor_write", "tensor_copy", "tensor_read"],
)
@isolated
def test_a_failure_of_each_call_raises_leaks_nothing_and_passes(call):
    def work():
        domain, tensor = filled()
        second = domain.allocate(5000)
        domain.copy(second, tensor)
        return second.numpy().tobytes()

    double = Double("neuron")
    double.fail(f"nrt_{call}", 101)
    words = "no address" if call == "tensor_get_va" else r"NRT_EXEC_UNIT_UNRECOVERABLE \(101\)"
    with pytest.raises(PinwireError, match=f"nrt_{call} failed on neuron:0: .*{words}"):
        work()
    assert work() == DATA.tobytes()
    assert double.count("allocations") == 0


@isolated
def test_threads_take_turns_in_the_library_and_initialise_it_once():
    double = Double("neuron", one_thread=True)
    results = []

    def work(number):
        domain, data = open_domain(f"neuron:{number % 2}"), np.full(1 << 18, number, np.uint8)
        for _ in range(100):
            tensor = domain.allocate(data.size)
            domain.copy(tensor, data)
            results.append(np.array_equal(tensor.numpy(), data))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert results == [True] * 400
    assert (double.count("nrt_init"), double.count("allocations")) == (1, 0)


@isolated
def test_a_forked_child_is_refused_and_frees_nothing():
    double = Double("neuron")
    domain, *tensors = filled()

    def child():
        calls = double.count("calls")
        for use in tensors[0].numpy, lambda: domain.allocate(1), lambda: domain.register(DATA):
            with pytest.raises(UnavailableError, match="before this process was forked"):
                use()
        address = tensors.pop().address
        assert query(address).device == "cpu"
        assert double.count("calls") == calls

    Child(child).finish()
    assert tensors[0].numpy().tobytes() == DATA.tobytes()


@pytest.mark.parametrize(("build", "offset"), [("", 8192 + 100), ("neuron-dmabuf-v1", 100)])
@isolated
def test_a_dmabuf_shows_the_slice_at_its_offset(build, offset):
    Double("neuron", build)
    domain, tensor = filled()
    assert domain.caps.dmabuf
    with domain.register(tensor[100:300]) as region:
        dmabuf = region.export_dmabuf()
        assert (dmabuf.offset, dmabuf.base_address + offset) == (offset, tensor.address + 100)
        assert os.pread(dmabuf.fd, 200, offset) == DATA[100:300].tobytes()
        assert not os.get_inheritable(dmabuf.fd)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(dmabuf.fd)


@pytest.mark.parametrize("build", BUILDS[:2])
@pytest.mark.parametrize(("status", "kind"), [(4, PinwireError), (1, UnavailableError)])
@isolated
def test_an_unsupported_export_is_told_from_a_failed_one(build, status, kind):
    Double("neuron", build, dmabuf_status=status)
    domain, tensor = filled()
    with domain.register(tensor) as region:
        with pytest.raises(PinwireError, match=rf"nrt_get_dmabuf_fd.*\({status}\)") as raised:
            region.export_dmabuf()
        assert raised.type is kind
        assert region.device_address == tensor.address


@isolated
def test_the_first_form_serves_where_the_second_is_unsupported():
    double = Double("neuron")
    tensor = filled()[1]
    double.fail("nrt_get_dmabuf_fd_v2", 2)
    assert backend_for("neuron").export_dmabuf(tensor.address + 9, 1)[1] == 9


@pytest.mark.parametrize(
    ("build", "words"), [("neuron-dmabuf-v1", "tensor's start"), ("neuron-no-dmabuf", "lacks")]
)
@isolated
def test_older_libraries_cannot_export_a_foreign_address(build, words):
    Double("neuron", build)
    assert open_domain("neuron").caps.dmabuf == (words != "lacks")
    with pytest.raises(UnavailableError, match=words):
        backend_for("neuron").export_dmabuf(User().allocate(64) + 8, 8)
