"""What only ROCm does to a transfer: mapped virtual memory, IPC by socket, and stale caches."""

import ctypes

import numpy as np
import pytest
from support.gear import LARGE, SMALL, double, holds, meet, on_doubles, tensor, user_of
from support.peers import PATIENCE
from support.producers import Producer
from support.stage import MIB, pattern

import pinwire

GPU, CHUNK = "rocm:0", MIB
pytestmark = on_doubles


def map_chunks(count):
    user, call = user_of(GPU), double(GPU).library.double_map_chunks
    call.restype = ctypes.c_void_p
    address = call(0, ctypes.c_size_t(CHUNK), ctypes.c_size_t(count))
    user.write(address, pattern(count * CHUNK))
    return user, address


def test_arrays_cross_the_chunks_of_an_expandable_segment(duet):
    data = pattern(3 * CHUNK)

    def sender(conn):
        _, address = map_chunks(3)
        whole = Producer(GPU, address, data.size)
        backwards = Producer(GPU, address + data.size - 1, 3000, strides=(-1000,))
        for _ in range(3):
            conn.send([backwards, whole])
        for start, size in ((address + 1, data.size), (address + data.size - 1, 2)):
            with pytest.raises(ValueError, match="passes the end of its allocation"):
                conn.send(Producer(GPU, start, size))
        with pytest.raises(ValueError, match="passes the end of its allocation"):
            conn.send(Producer(GPU, address, 2, strides=(-1,)))
        conn.send(pattern(data.size - 2, 1))

    def receiver(conn):
        for device, path in ((GPU, "device-ipc"), ("cpu", "bounce"), ("cpu", "bounce")):
            request = conn.irecv(device=device)
            backwards, whole = request.wait(PATIENCE)
            assert holds(whole, data) and holds(backwards, data[::-1000][:3000])
            assert request.status.path == path
        user, address = map_chunks(3)
        conn.recv_into(Producer(GPU, address + 1, data.size - 2))
        data[1:-1] = pattern(data.size - 2, 1)
        assert user.read(address, data.size) == data.tobytes()

    duet(sender, receiver)


def test_a_domain_copies_across_chunks(solo):
    @solo
    def _():
        found = np.zeros(3 * CHUNK - 5, np.uint8)
        with pinwire.memory.open_domain(GPU) as domain:
            domain.copy(found, Producer(GPU, map_chunks(3)[1] + 5, found.size))
        assert holds(found, pattern(3 * CHUNK)[5:])


@pytest.mark.parametrize(
    ("switches", "attaches"),
    [(({"no_ipc_socket": 1}, {}), 0), (({}, {"unreachable_exporter": 1}), 1)],
)
def test_without_the_runtimes_socket_messages_are_streamed(duet, switches, attaches):
    def sender(conn):
        for seed in range(2):
            conn.send([tensor(pattern(LARGE, seed), GPU) for _ in range(2)])

    def receiver(conn):
        for seed in range(2):
            request = conn.irecv()
            assert all(holds(one, pattern(LARGE, seed)) for one in request.wait(PATIENCE))
            assert request.status.path == "bounce"
        assert double(GPU).count("hsa_amd_ipc_memory_attach") == attaches

    duet(sender, receiver, switches)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_hip_sees_what_arrived_in_place(duet, size):
    def sender(conn):
        conn.send(tensor(pattern(size), GPU))
        conn.open_window(conn.recv()).write(pattern(size, 1))
        meet(conn)

    def receiver(conn):
        user = user_of(GPU)
        target = Producer(GPU, user.allocate(size), size)
        conn.recv_into(target)
        assert user.read(target.address, size) == pattern(size).tobytes()
        with conn.expose(target, writable=True) as window:
            conn.send(window.key)
            meet(conn)
        assert user.read(target.address, size) == pattern(size, 1).tobytes()
        with pinwire.memory.open_domain(GPU) as domain:
            domain.copy(target, pattern(size, 2))
        assert user.read(target.address, size) == pattern(size, 2).tobytes()

    duet(sender, receiver, ({}, {"stale_caches": 1}))


@pytest.mark.parametrize("no_hmm", [0, 1])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_managed_memory_is_staged_and_filled_after_its_queued_work(duet, no_hmm, size):
    def managed(user, byte):
        address = user.allocate_managed(size)
        user.write(address, pattern(size))
        pending = lambda stream: user.fill_later(address, byte, 10, stream)  # noqa: E731
        return Producer(GPU, address, size // 4, 2, strides=(4, 1), pending=pending), address

    expected = pattern(size).copy()
    expected[:10] = 7

    def sender(conn):
        source, address = managed(user_of(GPU), 7)
        for _ in range(3):
            conn.send(source)
        with pytest.raises(ValueError, match="passes the end of its allocation"):
            conn.send(Producer(GPU, address + 1, size))
        meet(conn)
        user_of(GPU).free(address)
        with pytest.raises(ValueError, match="is freed"):
            conn.send(Producer(GPU, address, size))

    def receiver(conn):
        user, rows = user_of(GPU), expected.reshape(-1, 4)[:, :2]
        assert holds(conn.recv(device="cpu"), rows)
        arrived = conn.recv()
        assert arrived.device == GPU and holds(arrived, rows)
        target, address = managed(user, 9)
        assert conn.recv_into(target).path == ("device-ipc" if size == LARGE else "bounce")
        found = np.frombuffer(user.read(address, size), np.uint8).reshape(-1, 4)
        assert np.array_equal(found[:, :2], rows) and found[0, 2] == 9
        assert np.array_equal(found[3:, 2:], expected.reshape(-1, 4)[3:, 2:])
        meet(conn)

    duet(sender, receiver, ({"no_hmm": no_hmm}, {"no_hmm": no_hmm}))
