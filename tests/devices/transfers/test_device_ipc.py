"""Mappings of a peer's device memory: made once, never stale, and given back."""

import os
import select
import signal

import numpy as np
import pytest
from support import gear
from support.gear import (
    GPUS,
    LARGE,
    double,
    guarded,
    holds,
    ipc,
    meet,
    need,
    on_doubles,
    put,
    tensor,
    user_of,
)
from support.leaks import descriptors
from support.peers import PATIENCE, eventually, in_thread, unique_address
from support.producers import Interface, Producer
from support.stage import MIB, Flag, linger, pattern

import pinwire

CHUNK = 2 * MIB


def takes(expected, path="device-ipc", device="cuda:0", then=None):
    """A receiver of the arrays that `expected()` yields."""

    def receiver(conn):
        for data in expected():
            target = tensor(data * 0, device)
            assert conn.recv_into(target, 0, timeout=PATIENCE).path == path
            assert holds(target, data)
        if then:
            then(conn)

    return receiver


@pytest.mark.parametrize(
    ("device", "open_over_stale"), [("cuda:0", 0), ("cuda:0", 1), ("rocm:0", 0)]
)
def test_a_new_allocation_at_the_same_address_gives_new_values(duet, device, open_over_stale):
    need(device)

    def sender(conn):
        user, addresses = user_of(device), set()
        for turn in range(200):
            address = user.allocate(LARGE)
            user.write(address, bytes([turn]) * LARGE)
            conn.send(Producer(device, address, LARGE))
            user.free(address)
            addresses.add(address)
        assert gear.ON_HARDWARE or len(addresses) == 1

    receiver = takes(lambda: (np.full(LARGE, turn, np.uint8) for turn in range(200)), device=device)
    duet(sender, receiver, ({}, {"open_over_stale": open_over_stale}))


@on_doubles
def test_already_mapped_flushes_the_stale_mapping_and_tries_again(duet):
    def sender(conn):
        user = user_of("cuda:0")
        first, second = user.allocate(CHUNK), user.allocate(CHUNK)
        user.write(second, pattern(LARGE))
        conn.send(Interface(second, LARGE))
        user.free(first)
        user.free(second)
        assert user.allocate(2 * CHUNK) == first
        user.write(first, pattern(LARGE))
        conn.send(Interface(first, LARGE))
        user.free(first)

    def receiver(conn):
        target = tensor(np.zeros(LARGE, np.uint8), "cuda:0")
        for _ in range(2 * 5):
            assert conn.recv_into(target).path == "device-ipc"
            assert holds(target, pattern(LARGE))
        assert ipc(conn, "retries")

    # Several rounds, since the sender's audit may remove a stale mapping first.
    duet(lambda conn: [sender(conn) for _ in range(5)], receiver)


@pytest.mark.parametrize("no_reopen", [0, 1])
def test_the_application_and_two_connections_map_one_allocation(duet, no_reopen):
    need("cuda:0")
    address, size = unique_address(), LARGE

    def sender(conn):
        user = user_of("cuda:0")
        place = user.allocate(size)
        user.write(place, pattern(size))
        conn.send(user.ipc_handle(place))
        with pinwire.connect(address) as other:
            sends = [in_thread(one.send, Interface(place, size)) for one in (conn, other) * 2]
            [send.result(PATIENCE) for send in sends]
        conn.send(Interface(place, size))
        meet(conn)

    def receiver(conn):
        user = user_of("cuda:0")
        mapped = user.ipc_open(conn.recv())
        with pinwire.listen(address) as listener, listener.accept(PATIENCE) as other:
            receives = [in_thread(one.recv) for one in (conn, other) * 2]
            assert all(holds(one.result(PATIENCE), pattern(size)) for one in receives)
        assert user.read(mapped, size) == pattern(size).tobytes()
        user.ipc_close(mapped)
        assert holds(conn.recv(), pattern(size))
        meet(conn)

    duet(sender, receiver, ({}, {"no_reopen": no_reopen}))


@pytest.mark.parametrize("device", GPUS)
def test_neighbours_in_one_allocation_take_one_mapping(duet, device):
    need(device)
    sizes = (64, 16 << 10, 128 << 10, 512 << 10, 4 * MIB, 1000)
    starts = [*np.cumsum([0, *sizes[:-2]]).tolist(), 200_001]  # the last is a slice of another
    whole = pattern(5 * MIB)

    def sender(conn):
        source = put(whole, device)
        for start, size in zip(starts, sizes, strict=True):
            conn.send(source[start : start + size])
        meet(conn)

    def receiver(conn):
        for start, size in zip(starts, sizes, strict=True):
            target, is_exactly = guarded(size, device)
            assert conn.recv_into(target).path == "device-ipc"
            assert is_exactly(whole[start : start + size])
        assert (ipc(conn, "misses"), ipc(conn, "hits")) == (1, len(sizes) - 1)
        meet(conn)

    duet(sender, receiver, eager_limit=0)


@pytest.mark.parametrize("shareable", [True, False])
def test_vmm_memory_goes_by_descriptors_or_by_staging(duet, shareable):
    need("cuda:0")
    whole = pattern(36 * MIB)  # more than the staging buffer holds
    grid = whole[: 5 * MIB].reshape(5120, 1024)
    expected = [
        whole[:160_000].view("i4").reshape(200, 200),
        whole[5:],
        grid[::-2, 3:700],
        whole[5:],
    ]

    def sender(conn):
        user = user_of("cuda:0")
        address = user.allocate_vmm(whole.size, CHUNK, shareable)
        user.write(address, whole)
        before = descriptors()
        for view in expected:
            place = address + view.ctypes.data - whole.ctypes.data
            conn.send(Interface(place, *view.shape, strides=view.strides, typestr=view.dtype.str))
        assert gear.ON_HARDWARE or descriptors().total() <= before.total() + 3
        meet(conn)

    def count(conn):
        assert ipc(conn, "misses") == (whole.size // CHUNK if shareable else 1)
        meet(conn)

    duet(sender, takes(lambda: expected, then=count))


@pytest.mark.parametrize("how", ["allocate_managed", "allocate_pooled"])
def test_managed_and_pooled_memory_goes_by_staging(duet, how):
    need("cuda:0")

    def sender(conn):
        user = user_of("cuda:0")
        address = getattr(user, how)(LARGE)
        user.write(address, pattern(LARGE))
        conn.send(Interface(address, LARGE))

    duet(sender, takes(lambda: [pattern(LARGE)]))


@on_doubles
@pytest.mark.parametrize("switches", [{"memory": 8 * MIB}, {"no_ipc": 1}])
def test_without_a_staging_buffer_it_streams(duet, switches):
    def sender(conn):
        user = user_of("cuda:0")
        address = user.allocate_vmm(CHUNK, CHUNK, shareable=False)
        user.write(address, pattern(LARGE))
        conn.send(Interface(address, LARGE))

    duet(sender, takes(lambda: [pattern(LARGE)], "bounce"), (switches, {}))


def test_new_backing_at_the_same_address_gives_new_values_and_frees_the_old(duet):
    need("cuda:0")
    released = Flag()

    def sender(conn):
        user = user_of("cuda:0")
        address = user.allocate_vmm(2 * CHUNK, CHUNK)
        for seed in range(4):
            user.write(address, pattern(3 * MIB, seed))
            conn.send(Interface(address, 3 * MIB))
            user.remap_vmm(address)
        released.wait()

    def let_go(conn):
        assert eventually(lambda: ipc(conn, "entries") == 0)
        assert gear.ON_HARDWARE or eventually(lambda: not double("cuda").count("mappings"))
        released.set()

    duet(sender, takes(lambda: (pattern(3 * MIB, seed) for seed in range(4)), then=let_go))


@pytest.mark.parametrize("device", GPUS)
def test_freed_memory_is_unmapped_and_the_rest_goes_with_the_sender(duet, device):
    need(device)
    settled = Flag()

    def sender(conn):
        user = user_of(device)
        kept = user.allocate(LARGE)
        conn.send(Producer(device, kept, LARGE))
        for turn in range(500):
            size = (1 << 30) - CHUNK * (turn % 11)
            spacer, address = user.allocate(CHUNK * (1 + turn % 7)), user.allocate(size)
            conn.send(Producer(device, address + size - LARGE, LARGE))
            user.free(address)
            user.free(spacer)
        settled.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    def receiver(conn):
        target = pinwire.empty(LARGE, "u1", device=device)
        for _ in range(501):
            conn.recv_into(target)
            assert ipc(conn, "bytes") < 4 << 30
        assert eventually(lambda: ipc(conn, "entries") == 1)
        settled.set()
        assert eventually(lambda: ipc(conn, "entries") == 0)
        assert gear.ON_HARDWARE or not gear.holdings(device)["mappings"]

    duet(sender, receiver, exits=(-signal.SIGKILL, 0))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("killed", [False, True])
def test_a_finished_send_outlives_its_sender(duet, device, killed):
    need(device)

    def sender(conn):
        conn.send(put(pattern(LARGE), device))
        conn.send(put(pattern(1000), device))
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)

    def receiver(conn):
        large = conn.recv(0)
        with pytest.raises(pinwire.PeerLostError if killed else pinwire.PeerClosedError):
            conn.recv(1, timeout=PATIENCE)
        assert holds(large, pattern(LARGE))
        assert holds(conn.recv(), pattern(1000))

    duet(sender, receiver, exits=(-signal.SIGKILL * killed, 0))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("goal", [None, "cpu"])
def test_a_dead_exporter_is_an_error(duet, device, mapped, goal):
    need(device)

    def sender(conn):
        source = put(pattern(LARGE), device)
        conn.send(source if mapped else None)
        conn.send(os.getpid())
        conn.isend(source)
        linger()

    def receiver(conn):
        conn.recv()
        pid, message = conn.recv(), conn.probe(claim=True, timeout=PATIENCE)
        exporter = os.pidfd_open(pid)
        signal.pidfd_send_signal(exporter, signal.SIGKILL)
        assert select.select([exporter], [], [], PATIENCE)[0]
        with pytest.raises(pinwire.PeerLostError):
            message.recv(device=goal, timeout=PATIENCE)

    duet(sender, receiver, exits=(-signal.SIGKILL, 0))


@pytest.mark.parametrize("device", GPUS)
def test_a_dead_importer_is_an_error(duet, device):
    need(device)

    def sender(conn):
        with pytest.raises(pinwire.PeerLostError):
            conn.send(put(pattern(LARGE), device), timeout=PATIENCE)

    def receiver(conn):
        assert conn.poll(PATIENCE)
        os.kill(os.getpid(), signal.SIGKILL)

    duet(sender, receiver, exits=(0, -signal.SIGKILL))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("size", [1000, LARGE])
@pytest.mark.parametrize("side_stream", [False, True])
def test_queued_work_comes_first_on_both_ends(duet, device, size, side_stream):
    need(device)

    def array(user, byte):
        """With a fill pending. Only the array interface can name another stream itself."""
        address = user.allocate(size)
        user.write(address, pattern(size))
        if not side_stream:
            pending = lambda stream: user.fill_later(address, byte, size, stream)  # noqa: E731
            return Producer(device, address, size, pending=pending), address
        stream = user.new_stream()
        if device == "cuda:0":
            user.fill_later(address, byte, size, stream)
            return Interface(address, size, stream=stream), address
        own = tensor(pattern(size), device)  # a Tensor follows every stream
        user.fill_later(own.address, byte, size, stream)
        return own, own.address

    def sender(conn):
        conn.send(array(user_of(device), 7)[0])

    def receiver(conn):
        user = user_of(device)
        target, address = array(user, 0)
        conn.recv_into(target)
        assert user.read_on(address, size, user.new_stream()) == bytes([7]) * size
        pinwire.empty(1, device=device).numpy()  # runs whatever is still queued
        assert user.read(address, size) == bytes([7]) * size

    duet(sender, receiver)


@on_doubles
@pytest.mark.parametrize(
    ("origin", "goal"),
    [("cuda:0", "cuda:0"), ("rocm:0", "rocm:0"), ("cuda:0", "rocm:0"), ("rocm:0", "cuda:0")],
)
def test_a_steady_loop_opens_pins_and_allocates_nothing(duet, origin, goal):
    calls = (
        *("cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemHostAlloc", "cuMemAlloc_v2"),
        *("hsa_amd_ipc_memory_create", "hsa_amd_ipc_memory_attach", "hsa_amd_memory_lock"),
        "hsa_amd_memory_pool_allocate",
    )

    def steadily(device, step):
        counts = []
        for _ in range(3):
            for _ in range(4):
                step()
            counts.append(sum(map(double(device).count, calls)))
        assert 0 < counts[0] == counts[2]

    def sender(conn):
        arrays = [tensor(pattern(size), origin) for size in (1000, 3 * MIB)]
        steadily(origin, lambda: [conn.send(array) for array in arrays])

    duet(sender, lambda conn: steadily(goal, lambda: [conn.recv(device=goal) for _ in range(2)]))
