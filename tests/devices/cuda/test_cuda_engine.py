"""Rows, and the memory of other processes."""

import os

import numpy as np
import pytest
from support.cuda_user import User
from support.doubles import Double, isolated

from pinwire import PinwireError

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(256, size=1000, dtype=np.uint8)
HOST, BYTES = DATA.ctypes.data, DATA.tobytes()
# The target's and the source's steps, for 5 runs of 8 bytes, and the copies that they take.
STEPS = [(8, 8, 1), (-8, -8, 1), (20, 8, 1), (8, 30, 1), (-20, -30, 1), (8, 0, 5), (-20, 8, 5)]
STEPS += [(20, 4, 5), (101, 8, 5)]


@pytest.mark.parametrize("strict", [0, 1])
@isolated
def test_rows_take_one_copy_where_the_pitches_allow(new_engine, strict):
    double = Double("cuda", max_pitch=100, strict_pitches=strict)
    user, engine = User(), new_engine()
    first, second = user.allocate(1000), user.allocate(1000)
    user.write(first, BYTES)
    for to, origin, copies in STEPS:
        expected, back = np.zeros_like(DATA), np.zeros_like(DATA)
        for row in range(5):
            expected[500 + row * to :][:8] = DATA[500 + row * origin :][:8]
        for direction, target, source in [
            ("up", second, HOST),
            ("within", second, first),
            ("down", back.ctypes.data, first),
        ]:
            user.write(second, bytes(1000))
            before = double.count("copies")
            engine.copy(direction, target + 500, source + 500, 8, 5, to, origin)
            engine.copy(direction, target, source, 0, 5, to, origin)
            engine.copy(direction, target, source, 8, 0, to, origin)
            engine.finish()
            refused = strict and direction == "within" and abs(to * origin) != 64
            assert double.count("copies") - before == (5 if refused else copies)
            got = back.tobytes() if direction == "down" else user.read(second, 1000)
            assert got == expected.tobytes()


@isolated
def test_copies_cross_adjacent_allocations(new_engine):
    Double("cuda")
    user, engine = User(), new_engine()
    parts = [user.allocate(512) for _ in range(6)]
    assert parts == list(range(parts[0], parts[0] + 3072, 512))
    engine.copy("up", parts[0] + 100, HOST, 1000)
    engine.finish()
    engine.copy("within", parts[3] + 300, parts[0] + 100, 1000)
    engine.finish()
    assert engine.read(parts[3] + 300, 1000) == BYTES
    engine.copy("up", parts[0], HOST, 500, 2, 600, 500)
    engine.finish()
    assert engine.read(parts[0] + 600, 500) == BYTES[500:]


@isolated
def test_many_copies_take_one_wait_and_dropping_the_engine_waits_too(new_engine, holdings):
    double, user = Double("cuda"), User()
    address, before = user.allocate(20_000), holdings(double)
    engine = new_engine()
    engine.copy("up", address + 19_999, HOST, 1, 20_000, -1, 0)
    engine.finish()
    engine.finish()
    assert (double.count("copies"), double.count("syncs")) == (20_000, 1)
    engine.copy("up", address, HOST, 1000)
    del engine
    assert user.read(address, 20_000) == BYTES + BYTES[:1] * 19_000
    assert holdings(double) == before


@isolated
def test_partly_pinned_memory_needs_the_bounce_buffer(new_engine):
    Double("cuda")
    user, engine = User(), new_engine()
    address = user.allocate(1000)
    user.pin(HOST, 500)
    for arguments, meaning in [
        (("up", address, HOST, 1000), "needs bounce"),
        (("down", HOST + 400, address, 60, 3, 70, 60), "needs bounce"),
        (("within", address, address + 4096, 10), "failed"),
    ]:
        with pytest.raises(PinwireError, match="invalid argument"):
            engine.copy(*arguments)
        assert engine.meaning == meaning
    engine.finish()


@pytest.mark.parametrize("vmm", [False, True])
@isolated
def test_a_peers_memory_is_mapped_and_its_word_checked(new_engine, new_peer, holdings, vmm):
    peer = new_peer(first_device=1)
    double, user, engine = Double("cuda"), User(), new_engine()
    theirs = peer.allocate_vmm(4 * MIB, 2 * MIB) + 2 * MIB if vmm else peer.allocate(1000)
    peer.write(theirs, BYTES)
    handle, length, fd = peer.share(theirs)
    ours, before = user.allocate(1000), holdings(double)
    for lie in [
        (handle, length + 1, fd),
        (handle, length + 2 * MIB, fd),
        (handle, 2**64 - 1, fd),
        (handle[:63] or b"x", length, fd),
        (bytes(64), length),
        (b"", 2 * MIB, -1),
    ]:
        with pytest.raises(PinwireError, match="failed on cuda:0: invalid argument"):
            engine.open(*lie)
        assert holdings(double) == before
    mapped = engine.open(handle, length, fd)
    engine.copy("within", ours, mapped, 1000)
    engine.finish()
    assert user.read(ours, 1000) == BYTES and double.count("mappings") == 1
    new_engine().close(mapped, length, vmm)
    assert holdings(double) == before
    double.set(no_peer_access=1)
    with pytest.raises(PinwireError, match="cuMemSetAccess" if vmm else "peer access"):
        engine.open(handle, length, fd)
    assert holdings(double) == before
    assert engine.backend.export_ipc(engine.backend.find(ours))
    peer.end()


@isolated
def test_stale_and_dead_handles(new_engine, new_peer):
    peer = new_peer()
    Double("cuda")
    engine, theirs = new_engine(), peer.allocate(1000)
    stale = engine.open(*(old := peer.share(theirs)))
    assert engine.backend.export_ipc(engine.backend.find(stale)) is None
    peer.free(theirs)
    assert peer.allocate(1000) == theirs and peer.count("freed_while_mapped") == 1
    peer.write(theirs, BYTES)
    with pytest.raises(PinwireError, match="CUDA_ERROR_ALREADY_MAPPED"):
        engine.open(*(new := peer.share(theirs)))
    assert engine.meaning == "is mapped"
    engine.close(stale, 1000)
    with pytest.raises(PinwireError, match="CUDA_ERROR_INVALID_HANDLE"):
        engine.open(*old)
    mapped = engine.open(*new)
    assert engine.read(mapped, 1000) == BYTES
    engine.close(mapped, 1000)
    peer.end()
    with pytest.raises(PinwireError, match="cuIpcOpenMemHandle_v2"):
        engine.open(*new)
    assert engine.meaning == "failed"


@isolated
def test_a_descriptor_is_not_inherited_and_outlives_its_chunk(new_engine):
    Double("cuda")
    user, engine = User(), new_engine()
    user.write(address := user.allocate_vmm(1, 2 * MIB), BYTES)
    fd = engine.export_descriptor(engine.backend.find(address))
    user.free_vmm(address)
    assert not os.get_inheritable(fd)
    assert engine.read(engine.open(b"", 2 * MIB, fd), 1000) == BYTES
