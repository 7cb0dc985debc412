"""Domains: their regions, keys and caches."""

import errno
import os
import subprocess
import sys
import weakref
import zlib

import numpy as np
import pytest
import torch
from support import seccomp
from support.device import FAR, install_accelerators
from support.doubles import isolated
from support.locking import PAGE, Pages, is_locked, limit_locking
from support.peers import PATIENCE, in_thread
from support.tensors import tensor_like

import pinwire
from pinwire._memory.device.backends import backend_for
from pinwire.memory import RegistrationCache, open_domain, query


@pytest.fixture(params=["yes", "no"])
def domain(request):
    with open_domain(cache=request.param) as opened:
        yield opened


def test_import_starts_no_thread_and_loads_no_back_end():
    code = """
import os, sys, numpy
before = len(os.listdir("/proc/self/task"))
import pinwire
assert pinwire.memory.open_domain and "pinwire._devices.host" not in sys.modules
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


@pytest.mark.parametrize("device", ["cuda", "ROCM:1", "neuron:0", torch.device("cuda:0")])
@isolated  # a vendor's library that is installed here would stay loaded
def test_a_device_that_is_not_there(device):
    with pytest.raises(pinwire.UnavailableError, match=r"(?i)cuda|rocm|hsa|neuron|nrt"):
        open_domain(device)


def test_no_name_is_public_by_accident(domain):
    with RegistrationCache(id, id, monitor="none") as cache, cache.acquire(b"key") as lease:
        for value, names in [
            (domain, "allocate caps close copy register stats unpack_key"),
            (domain.register(b"key"), "close device_address export_dmabuf pack_key"),
            (domain.allocate(1), "address device dtype handle nbytes numpy shape strides"),
            (cache, "acquire close entries flush insert invalidate lookup stats"),
            (lease, "address handle length release"),
        ]:
            assert [name for name in dir(value) if name[0] != "_"] == names.split()


def test_caps(domain):
    caps = domain.caps
    assert caps.registers == caps.allocates == caps.accesses == caps.detects == {"cpu"}
    assert caps.ipc and not caps.dmabuf
    assert caps.key_size == len(domain.register(b"key").pack_key())
    with pytest.raises(MemoryError, match=f"cannot allocate {4 * caps.max_allocation} bytes"):
        domain.allocate(4 * caps.max_allocation)


@pytest.mark.parametrize(
    ("keyword", "variable", "cached"),
    [
        (None, "", True),
        (None, " Off", False),
        (" YES ", "no", True),
        (False, "yes", False),
        ("0", "", False),
        ("Try", "no", True),
    ],
)
def test_the_cache_option(monkeypatch, keyword, variable, cached):
    monkeypatch.setenv("PINWIRE_CACHE", variable)
    pages = Pages(2)
    with open_domain(cache=keyword) as domain:
        for _ in range(3):
            domain.register(pages.array).close()
        stats = domain.stats()
        assert stats["cached"] == cached
        assert (stats["hits"], stats["misses"]) == ((2, 1) if cached else (0, 3))
        assert pages.locked() == ([0, 1] if cached else [])
    assert pages.locked() == []


def test_a_bad_cache_option():
    with pytest.raises(ValueError, match="cache must be one of yes, no, try; got 'sometimes'"):
        open_domain(cache="sometimes")


def test_where_memory_cannot_be_watched(wire):
    def child():
        seccomp.deny(errno.EPERM, "userfaultfd")
        with pytest.raises(pinwire.UnavailableError, match=r"cache is yes, but .*userfaultfd"):
            open_domain(cache="yes")
        pages, domain = Pages(2), open_domain(cache="try")
        with domain.register(pages.array):
            assert pages.locked() == [0, 1]
        assert pages.locked() == [] and not domain.stats()["cached"]

    wire.fork(child).finish()


def test_allocate():
    for size, nbytes in [(0, 0), (np.int64(5), 5), ("64k", 65536), (1e3, 1000)]:
        with open_domain() as domain:
            tensor = domain.allocate(size)
        assert (tensor.shape, tensor.dtype, tensor.device) == ((nbytes,), np.uint8, "cpu")
        assert tensor.address % 64 == 0
        np.from_dlpack(tensor)[:] = 7
        assert tensor.numpy().tobytes() == b"\7" * nbytes


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (-1, ValueError),
        (1.5, ValueError),
        (True, ValueError),
        (None, TypeError),
        (2**70, MemoryError),
    ],
)
def test_a_bad_size(size, error):
    with pytest.raises(error, match=str(size)):
        open_domain().allocate(size)


def test_a_peer_maps_what_the_host_allocates(wire):
    def peer(conn):
        target = np.zeros(1 << 20, np.uint8)
        assert conn.recv_into(target).path == "mapped"
        assert (target == 9).all()

    conn, child = wire.spawn(peer)
    tensor = open_domain().allocate(2 << 20)
    np.asarray(tensor)[:] = 9
    conn.send(tensor[100 : 100 + (1 << 20)])
    child.finish()


def test_query(monkeypatch):
    install_accelerators(monkeypatch)
    for device in ("cpu", "cuda:1"):
        tensor = open_domain(device).allocate(5000)
        for inside in (tensor, tensor[100::2], tensor.address + 4999, np.uint64(tensor.address)):
            assert query(inside) == (device, tensor.address, 5000)
    tensor = open_domain().allocate(64)
    assert query(torch.from_dlpack(tensor)[8:]).base == tensor.address
    for private in (np.zeros(3), b"abc", torch.ones(2), 0):
        assert query(private) == ("cpu", None, None)
    for bad, error in [(-1, ValueError), (2**64, ValueError), (True, TypeError), ("a", TypeError)]:
        with pytest.raises(error, match="address"):
            query(bad)


def test_a_region_spans_any_layout(domain):
    pages = Pages(6)
    array = pages.array.reshape(6, PAGE)[3:0:-2, 10:20]
    with domain.register(array) as region:
        key = domain.unpack_key(region.pack_key())
        assert key.address == region.device_address == pages.address + PAGE + 10
        assert key.length == 2 * PAGE + 10
        assert pages.locked() == [1, 2, 3]
        stats = domain.stats()
        assert (stats["regions"], stats["entries"], stats["bytes"]) == (1, 1, 3 * PAGE)
    assert domain.stats()["regions"] == 0


def test_every_kind_of_array_is_registered(domain):
    data, tensor, own = bytearray(100), torch.ones(5, 5).T, tensor_like(np.zeros(100, "u1"))
    addresses = [np.frombuffer(data, "u1").ctypes.data, tensor.data_ptr(), own.address]
    for array, address in zip([data, tensor, own], addresses, strict=True):
        with domain.register(array) as region:
            key = domain.unpack_key(region.pack_key())
            assert (key.address, key.length) == (address, 100)
            assert is_locked(address)
    for bad in ([1, 2], None, np.array([None])):
        with pytest.raises(TypeError, match="must be an array"):
            domain.register(bad)


def test_an_empty_array_pins_nothing(domain):
    pages = Pages(1)
    for array in (pages.array[5:5], b"", torch.ones(0, 3), domain.allocate(0)):
        with domain.register(array) as region:
            assert domain.unpack_key(region.pack_key()).length == 0
            assert pages.locked() == [] and domain.stats()["entries"] == 0


def test_domains_do_not_unlock_each_others_pages():
    pages = Pages(6)
    first, second, third = (open_domain(cache=cache) for cache in ("yes", "yes", "no"))
    first.register(pages.part(0, 3)).close()
    regions = [second.register(pages.part(2, 5)), third.register(pages.part(4, 6))]
    first.close()
    assert pages.locked() == [2, 3, 4, 5]
    regions[1].close()
    assert pages.locked() == [2, 3, 4]
    second.close()
    assert pages.locked() == []


@pytest.mark.parametrize("held", [False, True])
def test_remapped_memory_is_pinned_anew(domain, held):
    pages = Pages(4)
    old = domain.register(pages.array)
    if not held:
        old.close()
    pages.remap(1, 3)
    with domain.register(pages.array):
        old.close()
        assert pages.locked() == [0, 1, 2, 3]


def test_a_region_holds_its_array_until_it_is_closed_or_dropped(domain):
    for end in (lambda regions: regions[0].close(), list.clear):
        array = np.ones(100)
        alive, regions = weakref.ref(array), [domain.register(array)]
        del array
        assert alive() is not None
        end(regions)
        assert alive() is None and domain.stats()["regions"] == 0


def test_a_dropped_domain_lasts_as_long_as_its_regions():
    pages = Pages(2)
    region = open_domain(cache="yes").register(pages.array)
    assert pages.locked() == [0, 1]
    region.close()
    assert pages.locked() == []


def test_close(domain):
    pages = Pages(2)
    region, *others = [domain.register(pages.array) for _ in range(5)]
    key = region.pack_key()
    assert domain.stats()["regions"] == 1 + len(others)
    domain.close()
    assert pages.locked() == []
    assert domain.stats()["regions"] == domain.stats()["entries"] == 0
    for call in (
        lambda: domain.register(pages.array),
        lambda: domain.allocate(1),
        lambda: domain.copy(pages.array, pages.array),
        lambda: domain.unpack_key(key),
        lambda: region.device_address,
        region.pack_key,
        region.export_dmabuf,
    ):
        with pytest.raises(pinwire.ClosedError, match="is closed"):
            call()
    region.close()


def test_threads_share_a_domain(domain):
    pages = Pages(6)

    def work(first):
        for _ in range(100):
            with domain.register(pages.part(first, first + 3)):
                assert {first, first + 1, first + 2} <= set(pages.locked())

    for future in [in_thread(work, first) for first in range(4)]:
        future.result(PATIENCE)
    domain.close()
    assert pages.locked() == []


def test_a_forked_child_pins_for_itself(wire, domain):
    pages = Pages(2)
    region = domain.register(pages.array)

    def child():
        with pytest.raises(pinwire.ClosedError, match="belongs to the parent"):
            region.pack_key()
        with domain.register(pages.array):
            region.close()
            assert pages.locked() == [0, 1]
        domain.close()
        assert pages.locked() == []

    wire.fork(child).finish()
    assert pages.locked() == [0, 1] and region.pack_key()


def test_idle_pins_of_any_domain_make_room(wire):
    def child():
        limit_locking(4 * PAGE)
        pages, idle, busy = Pages(9), open_domain(cache="yes"), open_domain(cache="yes")
        held = idle.register(pages.part(8, 9))
        idle.register(pages.part(0, 3)).close()
        with busy.register(pages.part(4, 7)):
            assert pages.locked() == [4, 5, 6, 8]
            with pytest.raises(MemoryError, match=f"{PAGE} bytes .* the limit is {4 * PAGE}"):
                idle.register(pages.part(0, 1))
        assert idle.stats()["regions"] == 1 and is_locked(held.device_address)

    wire.fork(child).finish()


def test_a_key_is_checked(domain):
    region = domain.register(np.zeros(100))
    key = region.pack_key()
    for data in (key, bytearray(key), memoryview(key), np.frombuffer(key, "u1")):
        unpacked = domain.unpack_key(data)
        assert unpacked.address == unpacked.device_address == region.device_address
        assert unpacked.length == 800
    number, wrapping = int.from_bytes(key), key[:-12] + b"\xff" * 8
    flipped = [(number ^ 1 << bit).to_bytes(len(key)) for bit in range(8 * len(key))]
    wrapping += zlib.crc32(wrapping).to_bytes(4, "little")
    for damaged in (b"", key[:-1], key + b"\0", bytes(len(key)), wrapping, *flipped):
        with pytest.raises(pinwire.RevokedError, match="damaged key"):
            domain.unpack_key(damaged)
    with pytest.raises(TypeError, match="a packed key is bytes; got str"):
        domain.unpack_key(key.hex())


def test_host_memory_has_no_dmabuf(domain):
    with pytest.raises(pinwire.UnavailableError, match="cpu memory has no dma-buf"):
        domain.register(np.zeros(9)).export_dmabuf()


@pytest.mark.parametrize("cache", ["yes", "no"])
def test_a_domain_of_an_accelerator(monkeypatch, cache):
    install_accelerators(monkeypatch)
    pages, pins, host = Pages(3), backend_for("rocm").pins, open_domain()
    with open_domain("rocm", cache=cache) as domain:
        tensor = domain.allocate(100)
        region = domain.register(tensor[30:70])
        assert region.device_address == tensor.address + 30 and not pins
        dmabuf = region.export_dmabuf()
        assert (dmabuf.offset, dmabuf.length, dmabuf.base_address) == (30, 40, tensor.address)
        assert region.export_dmabuf().fd == dmabuf.fd

        staged = domain.register(pages.array[PAGE + 5 : PAGE + 9])
        assert [pin[:2] for pin in pins] == [pages.span(1, 2)]
        key = domain.unpack_key(staged.pack_key())
        assert key.device_address == pages.address + PAGE + 5 + FAR // 2
        with pytest.raises(pinwire.RevokedError, match="foreign key: it is for a rocm domain"):
            host.unpack_key(staged.pack_key())
        with pytest.raises(pinwire.UnavailableError, match="cpu cannot register memory on rocm:0"):
            host.register(tensor)
        with pytest.raises(pinwire.UnavailableError, match="cpu cannot access memory on rocm:0"):
            host.copy(bytearray(100), tensor)
        os.fstat(dmabuf.fd)
    assert not pins
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(dmabuf.fd)
