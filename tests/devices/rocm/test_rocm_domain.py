"""The copy domain of an AMD GPU."""

import ctypes
import gc
import mmap
import os

import numpy as np
import pytest
from support.doubles import Double, isolated
from support.peers import Child
from support.rocm_user import User

import pinwire
from pinwire._devices import releasing
from pinwire._memory.device.backends import backend_for, runtime_for
from pinwire._memory.rcache import monitor
from pinwire.memory import open_domain, query

PAGE = mmap.PAGESIZE


def pages(count):
    return np.frombuffer(mmap.mmap(-1, count * PAGE, mmap.MAP_PRIVATE), np.uint8)


def host_array(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


@isolated
def test_capabilities():
    Double("rocm", memory=1 << 30)
    caps = open_domain("rocm:1").caps
    assert caps.registers == caps.accesses == {"cpu", "rocm"}
    assert caps.allocates == caps.detects == {"rocm"}
    assert (caps.ipc, caps.dmabuf, caps.max_allocation) == (True, True, 1 << 30)


@isolated
def test_copies_in_every_direction_and_layout():
    double = Double("rocm")
    domain, data = open_domain("rocm:0"), np.random.default_rng(1).integers(0, 256, 9001, np.uint8)
    first, second = domain.allocate(9001), domain.allocate(9001)
    other = open_domain("rocm:1").allocate(9001)
    domain.copy(first, data[::-1])
    domain.copy(second, first)
    domain.copy(other, second)
    assert User(1).read(other.address, 9001) == data[::-1].tobytes()
    back = np.zeros(2 * 9001, np.uint8)
    domain.copy(back[::2], other)
    assert back[::2].tobytes() == data[::-1].tobytes() and not back[1::2].any()
    del first, second, other
    releasing.settle()
    assert double.count("allocations") == 0


@isolated
def test_detects_whose_memory_an_address_is():
    Double("rocm")
    domain, user, runtime = open_domain("rocm:1"), User(1), runtime_for("rocm")
    address, array = user.allocate(5000), pages(1)
    assert query(address + 4999) == ("rocm:1", address, 5000)
    assert runtime.device_of(address + 1) == 1 and backend_for("rocm:0").find(address) is None
    with domain.register(array):
        for host in (0, array.ctypes.data, user.allocate_host(100), address + 5000):
            assert runtime.device_of(host) is None
    user.free(address)
    assert runtime.device_of(address) is None


@isolated
def test_device_memory_is_registered_with_no_call():
    double = Double("rocm")
    domain = open_domain("rocm:0")
    part = domain.allocate(1000)[10:500]
    before = double.count("calls")
    with domain.register(part) as region:
        key = domain.unpack_key(region.pack_key())
    assert (key.address, key.device_address, key.length) == (part.address, part.address, 490)
    assert double.count("calls") == before


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
@isolated
def test_host_memory_is_locked_in_whole_pages(same, hidden):
    double = Double("rocm", same_pin_address=same, hidden_pins=hidden)
    domain, array = open_domain("rocm:0", cache="no"), pages(4)[PAGE + 5 : 2 * PAGE + 6]
    array[:] = 77
    with domain.register(array) as region:
        assert (double.count("pins"), double.count("pinned")) == (1, 2 * PAGE)
        assert (region.device_address == array.ctypes.data) == same
        key = domain.unpack_key(region.pack_key())
        assert (key.address, key.length) == (array.ctypes.data, array.nbytes)
        assert User().read(key.device_address, array.nbytes) == array.tobytes()
    assert double.count("pins") == 0


@pytest.mark.parametrize("cache", ["no", "try"])
@isolated
def test_pins_that_start_together_end_separately(cache):
    double = Double("rocm")
    array = pages(4)
    array[:] = np.arange(len(array)) % 251
    with open_domain("rocm:0", cache=cache) as domain:
        regions = [domain.register(array[: count * PAGE]) for count in (1, 2, 2, 3, 1)]
        while regions:
            for region in regions:
                length = domain.unpack_key(region.pack_key()).length
                seen = User().read(region.device_address, length)
                assert seen == array[:length].tobytes()
            regions.pop(len(regions) // 2).close()
    assert double.count("pins") == 0


@isolated
def test_cache_settings_where_memory_cannot_be_watched():
    double = Double("rocm")
    monitor.obstacle = lambda: "userfaultfd is forbidden"
    with pytest.raises(pinwire.UnavailableError, match="forbidden"):
        open_domain("rocm:0", cache="yes")
    array = pages(1)
    for cache in ("try", "no"):
        domain = open_domain("rocm:0", cache=cache)
        domain.register(array).close()
        assert not domain.stats()["cached"] and double.count("pins") == 0


@isolated
def test_the_monitor_invalidates_a_pin():
    double = Double("rocm")
    domain, memory = open_domain("rocm:0", cache="yes"), mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE)
    for _ in range(3):
        domain.register(memory).close()
    assert domain.stats()["misses"] == double.count("pins") == 1
    memory.close()
    assert domain.stats()["invalidations"] == 1
    domain.close()
    assert double.count("pins") == 0


@pytest.mark.parametrize("look_first", [False, True])
@isolated
def test_a_free_by_the_runtime_invalidates_a_pin(look_first):
    double = Double("rocm")
    domain, user = open_domain("rocm:0", cache="yes"), User()
    address = user.allocate_host(3 * PAGE)
    for _ in range(2):
        domain.register(host_array(address + PAGE, PAGE)).close()
    assert domain.stats()["misses"] == double.count("pins") == 1
    locks = double.count("hsa_amd_memory_lock")
    user.free_host(address)  # which unmaps nothing
    if look_first:
        assert domain.stats()["entries"] == 0
    assert user.allocate_host(3 * PAGE) == address
    domain.register(host_array(address + PAGE, PAGE)).close()
    assert (double.count("hsa_amd_memory_lock"), double.count("pins")) == (locks + 1, 1)
    assert domain.stats()["invalidations"] == 1


@isolated
def test_idle_pins_make_room():
    Double("rocm", pin_limit=3 * PAGE)
    domain, first, second = open_domain("rocm:0", cache="yes"), pages(2), pages(2)
    domain.register(first).close()
    with domain.register(second), pytest.raises(MemoryError, match="hsa_amd_memory_lock"):
        domain.register(first)


@isolated
def test_dmabuf_has_the_bytes_at_its_offset():
    double = Double("rocm")
    domain = open_domain("rocm:0")
    tensor = domain.allocate(3000)
    User().write(tensor.address + 1001, b"hello")
    with domain.register(tensor[1001:1006]) as region:
        key = region.export_dmabuf()
        assert os.pread(key.fd, key.length, key.offset) == b"hello"
        assert key.base_address + key.offset == tensor.address + 1001
        assert double.count("descriptors") == 1
    assert double.count("descriptors") == 0


@pytest.mark.parametrize(("variant", "cause"), [("rocm-no-dmabuf", "version"), ("", "kernel")])
@isolated
def test_without_dmabuf(variant, cause):
    Double("rocm", variant, no_dmabuf=True)
    domain = open_domain("rocm:0")
    assert not domain.caps.dmabuf
    with pytest.raises(pinwire.UnavailableError, match=cause):
        domain.register(domain.allocate(8)).export_dmabuf()


@isolated
def test_a_shortage_is_a_memory_error():
    Double("rocm", memory=1 << 20)
    domain = open_domain("rocm:0")
    held = domain.allocate(1 << 20)
    with pytest.raises(MemoryError, match=r"pool_allocate failed on rocm:0.*Something ran out"):
        domain.allocate(1)
    with pytest.raises(MemoryError, match="1048576"):
        domain.allocate(1 << 40)
    del held
    assert domain.allocate(1 << 20).nbytes == 1 << 20


@isolated
def test_a_copy_may_span_allocations_but_not_leave_them():
    double = Double("rocm")
    backend, user, data = backend_for("rocm:0"), User(), np.full(8192, 9, np.uint8)
    first, second = user.allocate(4096), user.allocate(4096)
    assert second == first + 4096
    backend.copy(first, data.ctypes.data, 8192)
    assert user.read(second, 4096) == bytes([9]) * 4096
    user.free(second)
    before = double.count("copies")
    with pytest.raises(ValueError, match="past their allocation"):
        backend.copy(first, data.ctypes.data, 4097)
    for target, source in [(data.ctypes.data, second), (first, second), (second, first)]:
        with pytest.raises(ValueError, match=f"{second:#x} is not memory of"):
            backend.copy(target, source, 16)
    assert double.count("copies") == before


@isolated
def test_a_source_that_the_driver_will_not_lock(tmp_path):
    Double("rocm", refuse_read_only=True)
    data = np.random.default_rng(2).bytes((4 << 20) + 7)
    (tmp_path / "data").write_bytes(data)
    domain = open_domain("rocm:0")
    tensor = domain.allocate(len(data))
    domain.copy(tensor, np.memmap(tmp_path / "data", np.uint8, "r"))
    assert User().read(tensor.address, len(data)) == data


@isolated
def test_a_forked_child_is_refused_and_releases_nothing():
    double = Double("rocm")
    domain, backend, array = open_domain("rocm:0", cache="no"), backend_for("rocm:0"), pages(1)
    held = [domain.allocate(8), domain.register(array), backend.new_engine()]
    held.append(domain.register(held[0]))
    held[-1].export_dmabuf()

    def child():
        before = double.count("calls")
        for use in (
            lambda: open_domain("rocm:1"),
            lambda: domain.allocate(1),
            lambda: domain.register(array),
            lambda: domain.copy(held[0], bytes(8)),
            lambda: runtime_for("rocm").device_of(held[0].address),
            lambda: backend.wait_for_stream(None, None),
            backend.new_engine,
        ):
            with pytest.raises(pinwire.UnavailableError, match="fork"):
                use()
        held.clear()
        gc.collect(0)
        assert double.count("calls") == before

    Child(child).finish()
    domain.copy(held[0], b"12345678")
    assert held[0].numpy().tobytes() == b"12345678"
