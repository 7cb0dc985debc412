"""A peer's mappings: the chunks of a segment side by side, their limit, and `empty_cache`."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from support import gear
from support.gear import GPUS, counting, double, holds, ipc, meet, need, on_doubles, tensor, user_of
from support.leaks import descriptors
from support.peers import PATIENCE, eventually
from support.producers import DEFAULT_STREAMS, Interface, Producer
from support.stage import MIB, Flag, pattern

import pinwire
from pinwire.memory import empty_cache

GPU, CHUNK = "cuda:0", 2 * MIB
COPIES = ("copies", "cuMemAlloc_v2")  # a sender that stages makes both


def segment(data):
    """Returns a function that gives the device's counterpart of a view of `data`."""
    user = user_of(GPU)
    address = user.allocate_vmm(data.nbytes, CHUNK)
    user.write(address, data.ravel())

    def like(view):
        start = address + view.ctypes.data - data.ctypes.data
        return Interface(start, *view.shape, strides=view.strides)

    return like


def receive(conn, expected, path="device-ipc"):
    target = tensor(np.zeros(expected.shape, np.uint8), GPU)
    assert conn.recv_into(target, 0, timeout=PATIENCE).path == path
    assert holds(target, expected)


def test_strided_arrays_that_span_chunks_are_copied_directly(duet):
    need(GPU)
    data = pattern(4 * CHUNK).reshape(-1, 4096)
    views = [data[500:600, :1000], data[::-3, 5:900], data[1100:, ::-1024].T, data[:513, :200]]

    def sender(conn):
        like = segment(data)
        with counting(*COPIES) as counts:
            for view in views:
                conn.send(like(view))
        assert counts == [0, 0]
        meet(conn)

    def receiver(conn):
        for view in views:
            receive(conn, view)
        assert ipc(conn, "misses") == 4
        assert gear.ON_HARDWARE or gear.holdings(GPU)["reservations"] == 1
        meet(conn)
        assert eventually(lambda: not ipc(conn, "entries"))
        assert gear.ON_HARDWARE or eventually(lambda: not gear.holdings(GPU)["reservations"])

    duet(sender, receiver, eager_limit=0)


@pytest.mark.parametrize("step", [1, -1])
def test_rows_of_a_pool_that_spans_chunks_are_read_directly(duet, step):
    need(GPU)
    data = pattern(3 * CHUNK).reshape(-1, 3072)
    pool = data[::step]

    def owner(conn):
        like = segment(data)
        with counting(*COPIES) as counts, conn.expose(like(pool)) as window:
            conn.send(window.key)
            meet(conn)
        assert counts == [0, 0]

    def reader(conn):
        remote, dice = conn.open_window(conn.recv()), np.random.default_rng(0)
        for rows in dice.permutation(700)[:50], dice.permutation(len(pool)):
            target = tensor(np.zeros_like(pool[rows]), GPU)
            assert remote.read(target, rows).path == "device-ipc"
            assert holds(target, pool[rows])
        assert ipc(conn, "misses") == 3
        meet(conn)

    duet(owner, reader)


@pytest.mark.parametrize("spare", [None, pytest.param(4, marks=on_doubles)])
def test_more_chunks_than_descriptors_at_a_time(duet, spare):
    need(GPU)
    count = 100

    def sender(conn):
        user = user_of(GPU)
        address = user.allocate_vmm(count * CHUNK, CHUNK)
        for number in range(count):
            user.write(address + number * CHUNK, pattern(1000, number))
        conn.send(tensor(pattern(MIB), GPU))
        conn.send(Interface(address, count, 1000, strides=(CHUNK, 1)))
        meet(conn)

    def receiver(conn):
        receive(conn, pattern(MIB))
        target, before = pinwire.empty((count, 1000), "u1", device=GPU), descriptors().total()
        bystander = conn.irecv(5)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if spare:
            free = sorted(set(range(1000)) - set(map(int, os.listdir("/proc/self/fd"))))
            resource.setrlimit(resource.RLIMIT_NOFILE, (free[spare], limits[1]))
        path = conn.recv_into(target, 0, timeout=PATIENCE).path
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert spare or path == "device-ipc"
        assert not bystander.done() and bystander.cancel()
        assert holds(target, np.stack([pattern(1000, number) for number in range(count)]))
        assert gear.ON_HARDWARE or descriptors().total() <= before
        meet(conn)

    duet(sender, receiver)


@on_doubles
def test_a_segment_moves_while_a_chunk_in_its_way_cannot_be_unmapped(duet):
    data = pattern(2 * CHUNK).reshape(-1, 4096)
    changed = np.concatenate([data[:512], ~data[512:]])

    def sender(conn):
        user = user_of(GPU)
        address = user.allocate_vmm(data.nbytes, CHUNK)
        for values in data, changed:
            user.write(address, values.ravel())
            conn.send(Interface(address, 1024, 100, strides=(4096, 1)))
            meet(conn)
            user.remap_chunk(address + CHUNK, CHUNK)
        meet(conn)

    def receiver(conn):
        user = user_of(GPU)
        receive(conn, data[:, :100])
        scratch, memory, stream = user.allocate(1), user.allocate(102_400), DEFAULT_STREAMS["cuda"]
        with user.holding(stream):
            user.fill_later(scratch, 7, 1, stream)
            meet(conn)
            status = conn.recv_into(Interface(memory, 1024, 100, stream=None), timeout=PATIENCE)
            assert status.path == "device-ipc" and double(GPU).count("reservations") == 2
        assert user.read(memory, 102_400) == changed[:, :100].tobytes()
        assert eventually(lambda: gear.holdings(GPU)["reservations"] == 1)
        meet(conn)
        meet(conn)

    duet(sender, receiver)


@on_doubles
def test_without_addresses_for_a_segment_its_chunks_are_mapped_one_by_one(duet):
    data = pattern(2 * CHUNK).reshape(-1, 4096)

    def sender(conn):
        like = segment(data)
        for view in data[600:], data, data[:, :100]:
            conn.send(like(view))
        meet(conn)

    def receiver(conn):
        double(GPU).fail("cuMemAddressReserve", 2)
        receive(conn, data[600:])
        receive(conn, data)
        receive(conn, data[:, :100], "bounce")
        meet(conn)

    duet(sender, receiver)


@pytest.mark.parametrize("device", GPUS)
def test_the_least_recently_used_mappings_go_above_the_limit(duet, device):
    need(device)
    order = [0, 1, 2, 1, 0, 1]

    def sender(conn):
        sources = [tensor(pattern(4 * MIB, seed), device) for seed in range(3)]
        for number in order:
            conn.send(sources[number])
        conn.send(sources)
        meet(conn)
        del sources
        meet(conn)

    def receiver(conn):
        for number in order:
            assert holds(conn.recv(), pattern(4 * MIB, number))
        assert [ipc(conn, name) for name in ("misses", "evictions", "bytes")] == [4, 2, 8 * MIB]
        assert all(holds(one, pattern(4 * MIB, seed)) for seed, one in enumerate(conn.recv()))
        assert ipc(conn, "bytes") == 8 * MIB
        meet(conn)
        assert eventually(lambda: not ipc(conn, "entries"))
        meet(conn)

    duet(sender, receiver, max_mapped_bytes="9 MiB")


@pytest.mark.parametrize("device", GPUS)
def test_empty_cache_returns_once_an_idle_peer_has_unmapped(duet, device):
    need(device)
    emptied, checked = Flag(), Flag()

    def sender(conn):
        source = tensor(pattern(4 * MIB), device)
        for _ in range(2):
            conn.send(source)
        empty_cache()
        emptied.set()
        checked.wait()
        conn.send(source)
        meet(conn)

    def receiver(conn):
        conn.recv(), conn.recv()
        emptied.wait()
        assert gear.ON_HARDWARE or not double(device).count("mappings")
        assert (ipc(conn, "entries"), ipc(conn, "misses")) == (0, 1)
        checked.set()
        assert holds(conn.recv(), pattern(4 * MIB))
        meet(conn)

    duet(sender, receiver)


@on_doubles
def test_empty_cache_waits_for_the_peers_driver_and_can_time_out(duet):
    busy, timed_out, emptied = Flag(), Flag(), Flag()

    def sender(conn):
        source = tensor(pattern(MIB), GPU)
        conn.send(source)
        busy.wait()
        with pytest.raises(TimeoutError, match=r"peer pid.*did not close its mappings within 0.1"):
            empty_cache(0.1)
        timed_out.set()
        empty_cache(PATIENCE)
        emptied.set()

    def receiver(conn):
        user, stream = user_of(GPU), DEFAULT_STREAMS["cuda"]
        target = conn.recv()
        with user.holding(stream):
            user.fill_later(target.address, 7, 1, stream)
            busy.set()
            timed_out.wait()
            assert double(GPU).count("mappings") == 1
        emptied.wait()

    duet(sender, receiver)


def test_empty_cache_does_not_wait_for_a_peer_that_has_died(duet):
    need(GPU)

    def sender(conn):
        conn.send(tensor(pattern(MIB), GPU))
        pid = conn.recv()
        os.kill(pid, signal.SIGSTOP)
        assert eventually(lambda: Path(f"/proc/{pid}/stat").read_text().split()[2] == "T")
        with pytest.raises(TimeoutError):
            empty_cache(0.05)
        os.kill(pid, signal.SIGKILL)
        empty_cache(PATIENCE)
        with pytest.raises(pinwire.PeerLostError):
            conn.recv()

    def receiver(conn):
        conn.recv()
        conn.send(os.getpid())
        conn.recv()

    duet(sender, receiver, exits=(0, -signal.SIGKILL))


@on_doubles
@pytest.mark.parametrize("device", GPUS)
def test_empty_cache_frees_idle_memory(looped, device):
    @looped
    def _(carry):
        empty_cache()
        with pytest.raises(ValueError, match="timeout"):
            empty_cache(-1)
        source = user_of(device).allocate(4 * MIB)
        carry(Producer(device, source, 4 * MIB))
        before = gear.holdings(device)["allocations"]
        empty_cache()
        assert double(device).count("allocations") == before - 1


def test_empty_cache_does_not_wait_for_an_end_that_nobody_uses_yet(solo):
    need(GPU)

    @solo
    def _():
        near, far = pinwire.pair()
        with near:
            request = near.isend(tensor(pattern(MIB), GPU))
            empty_cache(5)
            assert request.cancel()
        far.close()


@on_doubles
def test_a_full_device_has_the_peer_unmap_before_it_gives_up(duet):
    def full(conn):
        source = tensor(pattern(MIB), GPU)
        conn.send(source)
        with pytest.raises(MemoryError):
            conn.recv(0, device=GPU)
        meet(conn)
        conn.recv(0)

    def peer(conn):
        conn.recv()
        request = conn.isend(pattern(9 * MIB))
        meet(conn)
        assert not double(GPU).count("mappings")
        request.wait(PATIENCE)

    duet(full, peer, ({"memory": 8 * MIB}, {}))
