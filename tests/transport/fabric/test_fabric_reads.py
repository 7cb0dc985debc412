"""Large payloads move by reads of registered memory, and giving up on one is safe."""

import ctypes
import mmap
import time

import numpy as np
import pytest
from support import fabric
from support.payloads import noise, same
from support.peers import PATIENCE, Wire
from support.stage import MIB, Flag

import pinwire
from pinwire._transport.fabric import providers


def move(near, far, source, target):
    request = near.isend(source)
    status = far.recv_into(target, timeout=PATIENCE)
    request.wait(PATIENCE)
    return status


def bytes_read(conn):
    return conn.stats()["fabric"]["bytes_read"]


def test_a_reused_buffer_is_read_and_registered_once(wire):
    near, far = wire.pair()
    source, target = np.empty(MIB, np.uint8), np.empty(MIB, np.uint8)
    for number in range(10):
        source[:] = noise(MIB, number)
        assert move(near, far, source, target).path == "fabric"
        assert same(target, source)
    cache = near.stats()["registration_cache"]
    assert (cache["misses"], cache["hits"], cache["entries"]) == (1, 9, 1)
    assert far.stats()["fabric"] == {
        "provider": wire.options["provider"],
        "card": near.stats()["fabric"]["card"],
        "bytes_read": 10 * MIB,
        "restarts": 0,
        "failed": False,
    }
    needs_target = "hardware_mr" in wire.options.get("faults", "") and providers.version() >= (2, 0)
    needs_target |= wire.options["provider"] == "verbs"
    assert far.stats()["registration_cache"]["misses"] == needs_target


def test_without_a_cache_nothing_stays_registered(native):
    near, far = native.pair(cache="no")
    source, target = noise(MIB), np.empty(MIB, np.uint8)
    for _ in range(3):
        move(near, far, source, target)
    cache = near.stats()["registration_cache"]
    assert (cache["misses"], cache["entries"], bytes_read(far)) == (3, 0, 3 * MIB)


def test_a_structure_is_read_into_new_memory(wire):
    near, far = wire.pair()
    message = {"big": noise(9 * MIB), "small": noise(24, 1), "more": [noise(MIB, 2), "text"]}
    request = near.isend(message)
    got = far.recv(timeout=PATIENCE)
    request.wait(PATIENCE)
    assert same(got["big"], message["big"]) and same(got["small"], message["small"])
    assert same(got["more"][0], message["more"][0])
    assert bytes_read(far) >= 10 * MIB


def test_arrays_that_lie_side_by_side_are_registered_together(native):
    near, far = native.pair()
    source, target = noise(20 * 50_000).reshape(20, -1), np.zeros((20, 50_000), np.uint8)
    move(near, far, list(source[::-1]), list(target[::-1]))
    assert same(target, source) and bytes_read(far) >= source.nbytes
    assert near.stats()["registration_cache"]["misses"] == 2  # the other describes the list


def test_the_gaps_in_an_array_get_no_key(native):
    near, far = native.pair()
    source = noise(8 * MIB).reshape(8, MIB)[::2]
    target = np.empty((4, MIB), np.uint8)
    move(near, far, source, target)
    assert same(target, source.copy())
    with near.expose(source):
        assert near.stats()["registration_cache"]["misses"] == bytes_read(far) == 0


def test_a_target_with_gaps_is_read_into(wire):
    near, far = wire.pair()
    source, room = noise(4 * MIB).reshape(4, MIB), np.zeros((8, MIB), np.uint8)
    move(near, far, source, room[::2])
    assert same(room[::2].copy(), source) and not room[1::2].any()
    assert bytes_read(far) == 4 * MIB


def test_windows_move_by_reads_and_their_keys_end_with_them(wire):
    owner, user = wire.pair()
    pools = [noise(4 * MIB, seed).reshape(16, -1) for seed in range(2)]
    local = [np.zeros((3, MIB // 4), np.uint8) for _ in pools]
    with owner.expose(pools, writable=True) as window:
        remote = user.open_window(window.key)
        remote.read(local, [9, 2, 14], timeout=PATIENCE)
        assert all(same(ours, pool[[9, 2, 14]]) for ours, pool in zip(local, pools, strict=True))
        remote.write(local, [0, 5, 1], timeout=PATIENCE)
        assert all(same(ours, pool[[0, 5, 1]]) for ours, pool in zip(local, pools, strict=True))
        assert bytes_read(user) == bytes_read(owner) == 6 * MIB // 4
    assert owner.stats()["registration_cache"]["entries"] == 0


def test_a_failed_read_is_streamed_within_the_same_message(cleanup):
    wire = Wire(cleanup, "fabric", provider=fabric.native(), faults="read_err=1:4:3")
    near, far = wire.pair()
    target = np.empty(9 * MIB, np.uint8)
    for number in range(12):
        source = noise(9 * MIB, number)
        move(near, far, source, target)
        assert same(target, source)
    assert far.stats()["fabric"]["restarts"] > 0 and bytes_read(far) > 9 * MIB


def test_a_packet_that_the_provider_loses_is_noticed_and_sent_again(wire):
    near, far = wire.pair(faults="packet_lost=1:5:1", far={"faults": ""})
    for number in range(50):
        near.send(number)
    assert [far.recv(timeout=PATIENCE) for _ in range(50)] == list(range(50))
    assert far.stats()["fabric"]["failed"]


def test_a_read_from_a_stopped_sender_is_withdrawn_and_never_lands(wire):
    size = 24 * MIB
    posted = Flag()

    def produce(conn):
        conn.send(noise(MIB))  # so that the next read starts at once
        request = conn.isend(noise(size, 1))
        posted.set()
        request.wait()

    conn, child = wire.spawn(produce)
    conn.recv(timeout=PATIENCE)
    posted.wait()
    assert conn.probe(timeout=PATIENCE)
    child.stop()
    target = np.zeros(size, np.uint8)
    with pytest.raises(TimeoutError):
        conn.recv_into(target, timeout=0.05)
    if wire.options["provider"] != "verbs":  # a card may have finished its reads by now
        assert conn.stats()["fabric"]["restarts"] == 1
    target[:] = 7
    child.resume()
    assert same(conn.recv(timeout=PATIENCE), noise(size, 1))
    child.finish()
    assert target.min() == target.max() == 7


def test_a_sender_that_gives_up_may_unmap_what_was_being_read(wire):
    size = 64 * MIB
    target = np.frombuffer(mmap.mmap(-1, size), np.uint8)

    def consume(conn):
        while conn.recv_into(target).nbytes == size and target[0] != 3:
            raise AssertionError("a withdrawn message was delivered")

    conn, child = wire.spawn(consume)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    np.frombuffer(memory, np.uint8)[::4096] = 1
    request = conn.isend(np.frombuffer(memory, np.uint8))
    end = time.monotonic() + PATIENCE
    while not target[0] and time.monotonic() < end:
        pass
    child.stop()
    assert target[0] == 1 and request.cancel()
    del request
    memory.close()
    child.resume()
    conn.send(np.full(size, 3, np.uint8), timeout=PATIENCE)
    child.finish()
    assert target.min() == target.max() == 3


def test_all_that_was_sent_reaches_a_peer_that_is_stopped_until_after_the_close(wire):
    def consume(conn):
        conn.send("ready")
        assert [int(array[0]) for array in conn] == list(range(200))

    conn, child = wire.spawn(consume)
    conn.recv(timeout=PATIENCE)
    child.stop()
    for number in range(200):  # more packets than may be unread
        conn.send(np.full(20, number, np.uint8))
    conn.close(timeout=5)
    child.resume()
    child.finish()


def remapped(size):
    while True:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
            yield memory


def reallocated(size):
    while True:
        yield np.empty(5 * size, np.uint8)[:size]  # above the largest that malloc keeps


def grown(size):
    memory = bytearray(size)
    while True:
        yield memory
        memory.extend(bytes(5 * size))
        del memory[size:]


def resized(size):
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        while True:
            yield memory
            memory.resize(4096)
            memory.resize(size)


def discarded(size):
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        while True:
            yield memory
            memory.madvise(mmap.MADV_DONTNEED)


@pytest.mark.parametrize("changes", [remapped, reallocated, grown, resized, discarded])
def test_memory_that_changes_at_one_address_is_registered_again(native, changes, request):
    """A software provider would send the right bytes anyway, so the misses are the proof."""
    rounds = 1000 if request.config.getoption("--all-fabrics") else 12
    near, far = native.pair()
    target, sources, addresses = np.empty(8 * MIB, np.uint8), changes(8 * MIB), set()
    for number in range(rounds):
        source = np.frombuffer(next(sources), np.uint8)
        ctypes.memset(source.ctypes.data, number % 251, source.size)
        addresses.add(source.ctypes.data)
        move(near, far, source, target)
        assert target.min() == target.max() == number % 251
        del source
    sources.close()
    assert len(addresses) < rounds and bytes_read(far) == rounds * 8 * MIB
    if changes not in (grown, reallocated):  # malloc may well leave their pages where they are
        assert near.stats()["registration_cache"]["misses"] == rounds


def test_a_sender_that_dies_in_mid_read_is_lost(wire):
    conn, child = wire.spawn(lambda conn: conn.send(np.ones(256 * MIB, np.uint8)))
    target = np.zeros(256 * MIB, np.uint8)
    request = conn.irecv_into(target)
    end = time.monotonic() + PATIENCE
    while not target[MIB] and time.monotonic() < end:
        pass
    child.kill()
    with pytest.raises(pinwire.PeerLostError):
        request.wait(5)
