"""Memory that one process exports and another maps."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import c_long

import pytest
from support.doubles import Double, isolated
from support.peers import PATIENCE, Child
from support.rocm_engine import UPLOAD, Engine
from support.rocm_user import User

from pinwire import PinwireError
from pinwire._memory.device.backends import backend_for, runtime_for


@contextmanager
def exporter(**switches):
    """Gives a process that replaces its one allocation on request, and the means to ask."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        double, backend, user = Double("rocm", **switches), backend_for("rocm:0"), User()
        address = 0
        while theirs.poll(PATIENCE):
            data = theirs.recv()
            if data is None:
                theirs.send((user.read(address, 5), double.count("freed_while_mapped")))
                continue
            user.free(address)
            user.write(address := user.allocate(len(data)), data)
            allocation = backend.find(address)
            theirs.send((allocation, backend.export_ipc(allocation)))

    def ask(data):
        ours.send(data)
        assert ours.poll(PATIENCE)
        return ours.recv()

    child = Child(serve)
    try:
        yield child, ask
    finally:
        child.dispose()


@pytest.mark.parametrize("first_device", [0, 1, 5])
@isolated
def test_both_processes_see_the_same_bytes(first_device):
    with exporter(first_device=first_device) as (_, ask):
        double, engine = Double("rocm"), Engine()
        allocation, handle = ask(b"hello")
        first, second = engine.open(handle, 5), engine.open(handle, 5)
        assert len({first, second, allocation.base}) == 3
        assert engine.read(first, 5) == b"hello"
        engine.bounced[:5] = list(b"reply")
        engine.copy(UPLOAD, second, engine.bounce, 5)
        engine.finish()
        assert ask(None)[0] == b"reply"
        engine.close(first)
        Engine().close(second)
        assert double.count("mappings") == 0


@pytest.mark.parametrize("unique", [False, True])
@isolated
def test_a_generation_tells_apart_what_a_handle_may_not(unique):
    with exporter(unique_handles=unique) as (_, ask):
        double, engine = Double("rocm"), Engine()
        old, old_handle = ask(b"first")
        stale = engine.open(old_handle, 5)
        new, new_handle = ask(b"other")
        assert new.base == old.base and new.generation != old.generation
        assert (new_handle != old_handle) == unique
        assert engine.read(engine.open(new_handle, 5), 5) == b"other"
        assert ask(None)[1] == 1
        double.set(allow_stale_reads=True)
        assert engine.read(stale, 5) == b"first"
        double.set(allow_stale_reads=False)
        engine.read(stale, 5)
        assert double.count("violations")
        double.library.double_add(b"violations", c_long(-double.count("violations")))


@pytest.mark.parametrize("short", [False, True])
@isolated
def test_a_peers_handle_and_length_are_checked(short):
    with exporter() as (_, ask):
        double, engine = Double("rocm", short_attach=short), Engine()
        _, handle = ask(bytes(4096))
        wrong = [(handle, length) for length in (0, 4097, 1 << 30, 2**64 - 1)]
        for given in [*wrong, (b"", 4096), (handle + b"x", 4096), (bytes(32), 4096)]:
            with pytest.raises(PinwireError, match="hsa_amd_ipc_memory_attach"):
                engine.open(*given)
        double.fail("hsa_amd_pointer_info", 0x1000)
        with pytest.raises(PinwireError, match="hsa_amd_pointer_info"):
            engine.open(handle, 4096)
        assert double.count("mappings") == 0


@isolated
def test_a_dead_exporter_keeps_its_mappings_and_gives_no_more():
    with exporter() as (child, ask):
        Double("rocm")
        engine, (_, handle) = Engine(), ask(b"hello")
        mapped = engine.open(handle, 5)
        child.kill()
        assert engine.read(mapped, 5) == b"hello"
        with pytest.raises(PinwireError, match="attach"):
            engine.open(handle, 5)


@isolated
def test_without_peer_access_only_the_same_gpu_maps():
    with exporter(first_device=1) as (_, ask):
        Double("rocm", no_peer_access=True)
        same, (_, handle) = Engine("rocm:1"), ask(b"hello")
        assert same.read(same.open(handle, 5), 5) == b"hello"
        with pytest.raises(MemoryError, match="attach"):
            Engine("rocm:0").open(handle, 5)


@isolated
def test_an_import_is_device_memory_that_cannot_be_passed_on():
    with exporter() as (_, ask):
        Double("rocm")
        engine = Engine()
        mapped = engine.open(ask(b"hello")[1], 5)
        assert runtime_for("rocm").device_of(mapped) == 0
        assert engine.backend.export_ipc(engine.backend.find(mapped)) is None


@isolated
def test_an_allocation_is_exported_once_and_is_current_until_freed():
    double, engine, user = Double("rocm"), Engine(), User()
    backend, addresses = engine.backend, [user.allocate(64) for _ in range(300)]
    with ThreadPoolExecutor(4) as pool:
        repeated = [address + offset for address in addresses for offset in range(4)]
        found = list(pool.map(backend.find, repeated, timeout=PATIENCE))
        handles = set(pool.map(backend.export_ipc, found, timeout=PATIENCE))
        list(pool.map(user.free, addresses[::2], timeout=PATIENCE))
    assert len(set(found)) == len(handles) == double.count("hsa_amd_ipc_memory_create") == 300
    assert [engine.is_current(each) for each in found[::4]] == [False, True] * 150
    assert backend.find(user.allocate(64)) not in found
    with pytest.raises(ValueError, match="freed"):
        backend.export_ipc(found[0])


@isolated
def test_memory_that_the_runtime_will_not_share():
    Double("rocm", no_ipc=True)
    backend = backend_for("rocm:0")
    assert backend.export_ipc(backend.find(User().allocate(1))) is None
