"""Classifying, allocating, copying, waiting and exporting."""

import mmap
import os
import signal
from itertools import pairwise

import numpy as np
import pytest
from support.cuda_user import User
from support.doubles import Double, isolated
from support.peers import PATIENCE, in_thread

from pinwire import UnavailableError
from pinwire._memory.device.backends import backend_for, runtime_for
from pinwire.memory import open_domain, query

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(256, size=5 * MIB, dtype=np.uint8)
HOST = DATA.ctypes.data


@isolated
def test_each_kind_of_memory_is_classified_copied_and_shared_as_it_allows():
    Double("cuda")
    user, runtime, backend = User(1), runtime_for("cuda"), backend_for("cuda:1")
    for address, length, handle_size in [
        (user.allocate(1000), 1000, 64),
        (user.allocate_managed(1000), 1000, None),
        (user.allocate_pooled(1000), 1000, None),
        (user.allocate_vmm(6 * MIB, 2 * MIB) + 2 * MIB, 2 * MIB, 0),
        (user.allocate_vmm(2 * MIB, 2 * MIB, shareable=False), 2 * MIB, None),
    ]:
        assert runtime.device_of(address + 999) == 1
        assert query(address + 999) == ("cuda:1", address, length)
        assert backend_for("cuda:0").find(address) is None
        handle = backend.export_ipc(backend.find(address))
        assert (None if handle is None else len(handle)) == handle_size
        backend.copy(address, HOST, 1000)
        assert user.read(address, 1000) == DATA[:1000].tobytes()
    user.pin(HOST, 100)
    for address in (0, HOST, HOST + MIB, 2**64 - 1):
        assert runtime.device_of(address) is backend.find(address) is None


@isolated
def test_new_memory_at_an_old_address_is_another_generation(new_engine):
    double, user, engine = Double("cuda"), User(), new_engine()
    backend = engine.backend
    plain, chunk = backend.find(user.allocate(99)), backend.find(user.allocate_vmm(1, 2 * MIB))
    handle = backend.export_ipc(plain)
    assert backend.export_ipc(plain) == handle and double.count("cuIpcGetMemHandle") == 1
    assert engine.is_current(plain) and engine.is_current(chunk)
    user.free(plain.base)
    assert not engine.is_current(plain) and backend.find(plain.base) is None
    assert user.allocate(99) == plain.base
    user.remap_vmm(chunk.base)
    for old in (plain, chunk):
        new = backend.find(old.base)
        assert new[:2] == old[:2] and engine.is_current(new) and not engine.is_current(old)
    assert backend.export_ipc(backend.find(plain.base)) != handle
    with pytest.raises(ValueError, match="has been freed"):
        backend.export_ipc(chunk)


@isolated
def test_a_device_without_ipc_shares_nothing():
    Double("cuda", no_ipc=1)
    backend = backend_for("cuda")
    address, _owner = backend.allocate(1)
    assert not backend.capabilities().ipc and backend.export_ipc(backend.find(address)) is None


@isolated
def test_memory_without_a_buffer_id_is_not_shared():
    Double("cuda", no_chunk_ids=1)
    backend = backend_for("cuda")
    assert backend.export_ipc(backend.find(User().allocate_vmm(1, 2 * MIB))) is None


@isolated
def test_small_allocations_share_blocks_and_never_overlap():
    double, backend = Double("cuda"), backend_for("cuda")
    sizes = [1, 512, 513, 3000] * 5000 + [MIB, MIB, MIB + 1, 2 * MIB + 1]
    held = sorted((*backend.allocate(size), size) for size in sizes)
    assert all(low + size <= high for (low, _, size), (high, _, _) in pairwise(held))
    assert all(address % 512 == 0 for address, _, _ in held)
    assert double.count("cuMemAlloc_v2") == 3 + 3 + 10 + 3
    assert double.count("bytes") == 40 * MIB
    del held[100:2000:2]
    held += [backend.allocate(1) for _ in range(950)]
    assert double.count("cuMemAlloc_v2") == 19
    held.clear()
    assert double.count("allocations") == 0


@isolated
def test_a_shortage_is_a_memory_error():
    Double("cuda", memory=4 * MIB)
    domain = open_domain("cuda")
    assert domain.caps.max_allocation == 4 * MIB
    for nbytes in (4 * MIB + 1, 2**63 - 1, 2**64 + 5):
        with pytest.raises(MemoryError):
            backend_for("cuda").allocate(nbytes)
    assert domain.allocate(4 * MIB).nbytes == 4 * MIB


@isolated
def test_threads_allocate_and_copy_side_by_side():
    double, domain = Double("cuda"), open_domain("cuda")

    def work(start):
        for size in range(1, 30_000, 1000):
            first, second = domain.allocate(size), domain.allocate(size)
            with domain.register(data := DATA[start : start + size]):
                domain.copy(first, data)
            domain.copy(second, first)
            assert (second.numpy() == data).all()

    for future in [in_thread(work, start) for start in range(0, 20_000, 5000)]:
        future.result(PATIENCE)
    domain.close()
    assert (double.count("allocations"), double.count("streams"), double.count("pins")) == (0, 1, 1)


@isolated
def test_a_copy_is_complete_on_return_and_waits_for_no_other_stream():
    Double("cuda")
    user, backend = User(), backend_for("cuda")
    first, second, back = user.allocate(5 * MIB), user.allocate_vmm(5 * MIB, 2 * MIB), DATA * 0
    user.fill_later(first, 7, 100, 1)
    backend.copy(first, HOST, 5 * MIB)
    backend.copy(second, first, 5 * MIB)
    assert user.read(second, 5 * MIB) == DATA.tobytes()
    backend.copy(back.ctypes.data, first, 5 * MIB)
    assert (back == DATA).all() and user.read_on(first, 100, 1) == b"\7" * 100


@isolated
def test_partly_pinned_memory_is_copied_through_the_bounce_buffer():
    Double("cuda")
    user, domain, back = User(), open_domain("cuda"), DATA * 0
    user.pin(HOST + 10, 10)
    user.pin(back.ctypes.data, MIB)
    domain.copy(tensor := domain.allocate(DATA.size), DATA)
    domain.copy(back, tensor)
    assert (back == DATA).all()


@isolated
def test_bad_pointers_raise_before_any_copy():
    double, user, backend = Double("cuda"), User(), backend_for("cuda")
    good, foreign, freed = user.allocate(1000), User(1).allocate(1000), user.allocate(1000)
    user.free(freed)
    for first, second, nbytes, reason in [
        (good, freed, 10, "may have been freed"),
        (freed, HOST, 10, "may have been freed"),
        (good, 0, 10, "neither host memory"),
        (good, foreign, 10, "on cuda:1, not on cuda:0"),
        (good + 1, HOST, 1000, "pass the end"),
        (HOST, HOST + 100, 10, "neither .* is memory on cuda:0"),
    ]:
        for target, source in ((first, second), (second, first)):
            with pytest.raises(ValueError, match=reason):
                backend.copy(target, source, nbytes)
    assert double.count("copies") == 0


@isolated
def test_waiting_runs_the_named_stream_alone():
    Double("cuda")
    user, backend = User(), backend_for("cuda")
    address, other = user.allocate(2), user.new_stream()
    for byte, stream in enumerate([user.new_stream(), 0, 1, 2]):
        user.write(address, b"ab")
        user.fill_later(address, byte, 1, stream)
        user.fill_later(address + 1, 9, 1, other)
        backend.wait_for_stream(-1, 0)
        assert user.read(address, 2) == b"ab"
        backend.wait_for_stream(stream, PATIENCE)
        assert user.read(address, 2) == bytes([byte]) + b"b"
    backend.wait_for_stream(None, None)
    assert user.read(address, 2) == b"\3\11"
    with pytest.raises(ValueError, match="a CUDA stream is"):
        backend.wait_for_stream(-2, 0)


@isolated
def test_a_timeout_and_ctrl_c_end_the_wait():
    double, user, backend = Double("cuda", stall=1), User(), backend_for("cuda")
    backend.wait_for_stream(stream := user.new_stream(), 0)
    user.fill_later(user.allocate(1), 1, 1, stream)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match="still busy"):
            backend.wait_for_stream(stream, timeout)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        backend.wait_for_stream(stream, PATIENCE)
    assert double.count("events") == 0
    assert double.count("cuCtxPushCurrent_v2") == double.count("cuCtxPopCurrent_v2")


@isolated
def test_a_dmabuf_covers_whole_pages_and_keeps_the_offset(holdings):
    double, domain, page = Double("cuda"), open_domain("cuda"), mmap.PAGESIZE
    tensor = domain.allocate(2 * MIB)
    before = holdings(double)
    with domain.register(tensor[page + 100 : 2 * page + 1]) as region:
        dmabuf = region.export_dmabuf()
        assert (dmabuf.offset, dmabuf.base_address) == (100, tensor.address + page)
        assert os.fstat(dmabuf.fd).st_size == 2 * page
        assert region.device_address == tensor.address + page + 100 and double.count("pins") == 0
    assert holdings(double) == before
    with pytest.raises(UnavailableError, match="that memory has no dma-buf"):
        backend_for("cuda").export_dmabuf(User().allocate_managed(page), page)


@pytest.mark.parametrize(("variant", "no_dmabuf"), [("cuda-old", 0), ("", 1)])
@isolated
def test_dmabuf_is_optional(variant, no_dmabuf):
    Double("cuda", variant, no_dmabuf=no_dmabuf)
    domain = open_domain("cuda")
    assert not domain.caps.dmabuf
    with pytest.raises(UnavailableError, match="no dma-buf export"):
        domain.register(domain.allocate(9)).export_dmabuf()


@isolated
def test_a_timeout_ends_a_wait_for_the_whole_device_on_an_old_driver():
    Double("cuda", "cuda-old")
    backend, user = backend_for("cuda"), User()
    address, stream = user.allocate(4), user.new_stream()
    with user.holding(stream):
        user.fill_later(address, 7, 4, stream)
        with pytest.raises(TimeoutError):
            backend.wait_for_stream(None, 0.02)
    backend.wait_for_stream(None, None)
    assert user.read(address, 4) == bytes([7] * 4)
