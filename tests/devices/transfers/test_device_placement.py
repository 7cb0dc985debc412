"""Where `recv` puts arrays, and the memory that it uses for them."""

import gc
import threading

import numpy as np
import pytest
from support import gear
from support.gear import (
    DEVICES,
    GPUS,
    LARGE,
    SMALL,
    double,
    holds,
    meet,
    need,
    on_doubles,
    put,
    tensor,
    user_of,
    where,
)
from support.peers import PATIENCE
from support.stage import MIB, Flag, pattern

import pinwire
from pinwire._devices import releasing
from pinwire._memory.device import allocators, recv_pool


def sends(device, *sizes):
    def sender(conn):
        for size in sizes:
            conn.send(put(pattern(size), device))

    return sender


@pytest.mark.parametrize("device", [*DEVICES, "cuda:1", "rocm:1"])
def test_arrays_stay_on_their_device_but_for_neuron(duet, device):
    need(device)

    def receiver(conn):
        for size in (SMALL, LARGE):
            got = conn.recv()
            assert where(got) == ("cpu" if device == "neuron:0" else device)
            assert holds(got, pattern(size))

    duet(sends(device, SMALL, LARGE), receiver)


@on_doubles
@pytest.mark.parametrize("kind", ["cuda", "rocm"])
@pytest.mark.parametrize(
    ("seen", "goal", "path", "reason"),
    [
        ({"first_device": 1}, "0", "device-ipc", None),
        ({"first_device": 2, "no_peer_access": 1}, "0", "bounce", "not visible"),
        ({"devices": 0}, None, "bounce", None),
    ],
)
def test_devices_are_matched_by_identity_and_not_by_number(duet, kind, seen, goal, path, reason):
    def receiver(conn):
        request = conn.irecv()
        got = request.wait(PATIENCE)
        assert holds(got, pattern(LARGE))
        assert (where(got), request.status.path) == (f"{kind}:{goal}" if goal else "cpu", path)
        assert [reason in text for text in conn.stats()["fallbacks"]] == [True] * bool(reason)

    duet(sends(f"{kind}:1", LARGE), receiver, ({"devices": 2}, {"devices": 2} | seen))


@on_doubles
@pytest.mark.parametrize("denied", [0, 1])
@pytest.mark.parametrize(
    ("kind", "call"), [("cuda", "cuIpcOpenMemHandle_v2"), ("rocm", "hsa_amd_ipc_memory_attach")]
)
def test_a_gpu_that_the_receiver_cannot_list_is_tried_once(duet, kind, call, denied):
    def receiver(conn):
        for _ in range(3):
            request = conn.irecv()
            assert holds(request.wait(PATIENCE), pattern(4 * MIB))
            assert request.status.path == ("bounce" if denied else "device-ipc")
        # ROCm's refusal reads as a shortage, after which the first open is repeated.
        assert double(kind).count(call) == (1 + (kind == "rocm") if denied else 3)

    hidden = {"first_device": 2, "no_peer_access": denied}
    duet(sends(f"{kind}:0", *[4 * MIB] * 3), receiver, ({}, hidden))


@on_doubles
@pytest.mark.parametrize("kind", ["cuda", "rocm"])
@pytest.mark.parametrize("denied", [0, 1])
def test_another_device_is_reached_by_peer_access_or_through_the_host(duet, kind, denied):
    def receiver(conn):
        request = conn.irecv(device=f"{kind}:1")
        assert holds(request.wait(PATIENCE), pattern(LARGE))
        assert request.status.path == ("bounce" if denied else "device-ipc")
        assert len(conn.stats()["fallbacks"]) == denied

    duet(sends(f"{kind}:0", LARGE), receiver, ({}, {"no_peer_access": denied}))


@pytest.mark.parametrize("device", DEVICES[1:])
def test_only_arrays_go_to_the_device_and_the_path_says_so(duet, device):
    need(device)
    message = ["text", b"bytes", bytearray(b"more"), np.float32(3)]

    def sender(conn):
        conn.send(message)
        conn.send(bytes(LARGE))
        conn.send(np.arange(5))

    def receiver(conn):
        for expected in (message, bytes(LARGE)):
            request = conn.irecv(device=device)
            assert request.wait(PATIENCE) == expected
            assert request.status.path != "bounce"
        got = conn.probe(claim=True, timeout=PATIENCE).recv(device=device)
        assert (type(got), got.device) == (pinwire.Tensor, device)

    duet(sender, receiver)


def test_a_bad_device_is_refused_before_a_message_is_taken(duet):
    def receiver(conn):
        with pytest.raises(ValueError, match="'tpu:0'; use cpu, cuda:N, rocm:N or neuron:N"):
            conn.recv(device="tpu:0")
        with pytest.raises(pinwire.UnavailableError):
            conn.recv(device="cuda:999")
        assert holds(conn.recv(), pattern(SMALL))

    duet(sends("cpu", SMALL), receiver)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("into", [False, True])
def test_a_posted_receive_is_served_while_its_owner_blocks(duet, device, into):
    need(device)
    posted, sent = Flag(), Flag()

    def sender(conn):
        source = put(pattern(LARGE), device)
        posted.wait()
        conn.send(source, timeout=PATIENCE)
        sent.set()

    def receiver(conn):
        target = put(np.zeros(LARGE, np.uint8), device)
        request = conn.irecv_into(target) if into else conn.irecv(device=device)
        posted.set()
        sent.wait()
        assert holds(target if into else request.wait(0), pattern(LARGE))

    duet(sender, receiver)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_posted_send_is_served_while_its_owner_blocks(duet, device):
    need(device)
    received = Flag()

    def sender(conn):
        conn.isend(put(pattern(5 * MIB), device))
        received.wait()

    def receiver(conn):
        assert holds(conn.recv(device="cpu", timeout=PATIENCE), pattern(5 * MIB))
        received.set()

    duet(sender, receiver)


class Gate:
    """Stops the first allocation for a received array, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()
        allocate = allocators.recycler.allocate

        def held(*requests):
            self.reached.set()
            assert self.opened.wait(PATIENCE)
            return allocate(*requests)

        allocators.recycler.allocate = held


def test_memory_made_for_a_cancelled_receive_does_not_serve_the_next(duet):
    need("cuda:0", "cuda:1")

    def receiver(conn):
        gate = Gate()
        request = conn.irecv(device="cuda:0")
        assert gate.reached.wait(PATIENCE)
        assert request.cancel()
        del request
        request = conn.irecv(device="cuda:1")
        gate.opened.set()
        assert request.wait(PATIENCE).device == "cuda:1"

    duet(sends("cpu", LARGE), receiver)


@on_doubles
def test_memory_made_for_a_withdrawn_message_does_not_serve_the_next(duet):
    def sender(conn):
        source = tensor(pattern(LARGE), "cuda:0")
        double("cuda").fail("cuMemcpyDtoHAsync_v2", 999)  # once the receiver has its memory
        with pytest.raises(pinwire.PinwireError, match="cuMemcpyDtoHAsync"):
            conn.send(source)
        conn.send(pattern(LARGE, 1))

    def receiver(conn):
        got = conn.recv()
        assert type(got) is np.ndarray
        assert holds(got, pattern(LARGE, 1))

    duet(sender, receiver, ({}, {"first_device": 2, "no_peer_access": 1}))


@on_doubles
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("size", [SMALL, MIB])
@pytest.mark.parametrize("received", [False, True])
def test_a_kernel_on_dropped_memory_does_not_reach_the_next_array(duet, device, size, received):
    def receiver(conn):
        user = user_of(device)
        stream, neighbour = user.new_stream(), pinwire.empty(size, "u1", device=device)
        old = conn.recv() if received else pinwire.empty(size, "u1", device=device)
        # Memory that has never been used is handed out first, so the rest of its block is taken.
        _rest = [
            pinwire.empty(size, "u1", device=device)
            for _ in range((2 * MIB >> (size - 1).bit_length()) - 2)
        ]
        address = old.address
        user.fill_later(address, 0, size, stream)
        del old
        releasing.settle()
        got = conn.recv()
        assert got.address == address != neighbour.address
        assert holds(got, pattern(size))

    duet(sends(device, *[size] * (1 + received)), receiver)


@on_doubles
@pytest.mark.parametrize("device", DEVICES[1:])
def test_idle_memory_is_bounded_and_goes_with_the_last_connection(duet, device):
    sizes = [2 * MIB * (1 + turn % 5) + 512 * turn for turn in range(12)]

    def receiver(conn):
        recv_pool.MIN_KEPT = 16 * MIB
        for _ in sizes:
            conn.recv(device=device)
            assert double(device).count("bytes") <= 26 * MIB
        assert double(device).count("bytes")
        conn.close()
        gc.collect()
        assert not any(gear.holdings(device).values())

    duet(sends("cpu", *sizes), receiver)


@on_doubles
@pytest.mark.parametrize("device", GPUS)
def test_arrays_of_changing_sizes_reuse_their_memory(duet, device):
    sizes = [20 * MIB + 5000 + 4096 * turn for turn in range(10)]
    calls = "cuMemAlloc_v2", "hsa_amd_memory_pool_allocate"

    def receiver(conn):
        conn.recv(device=device)
        with gear.counting(*calls, device=device) as counts:
            for size in sizes[1:]:
                assert conn.recv(device=device).nbytes == size
        assert counts == [0, 0]

    duet(sends("cpu", *sizes), receiver)


@on_doubles
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_full_device_gives_up_idle_memory_and_then_keeps_the_message(duet, device):
    def receiver(conn):
        conn.recv(device=device)
        assert holds(conn.recv(device=device), pattern(5 * MIB))
        with pytest.raises(MemoryError, match=f"needs {9 * MIB} bytes on {device}.*stays queued"):
            conn.recv(device=device)
        assert holds(conn.recv(), pattern(9 * MIB))

    duet(sends("cpu", 6 * MIB, 5 * MIB, 9 * MIB), receiver, ({}, {"memory": 8 * MIB}))


@on_doubles
def test_a_full_device_gives_up_idle_mappings(duet):
    def sender(conn):
        source = tensor(pattern(MIB), "cuda:0")
        conn.send(source)
        conn.send(pattern(9 * MIB))
        meet(conn)

    def receiver(conn):
        conn.recv()
        assert gear.holdings("cuda")["mappings"] == 1
        with pytest.raises(MemoryError):
            conn.recv(device="cuda:0")
        assert gear.holdings("cuda")["mappings"] == 0
        assert holds(conn.recv(), pattern(9 * MIB))
        meet(conn)

    duet(sender, receiver, ({}, {"memory": 8 * MIB}))


def test_without_a_cache_no_mapping_outlasts_its_message(duet):
    need("cuda:0")

    def sender(conn):
        source = tensor(pattern(MIB), "cuda:0")
        conn.send(source)
        conn.send(source)

    def receiver(conn):
        for turn in (1, 2):
            assert holds(conn.recv(), pattern(MIB))
            assert (gear.ipc(conn, "entries"), gear.ipc(conn, "misses")) == (0, turn)

    duet(sender, receiver, cache="no")


@pytest.mark.parametrize("device", DEVICES[1:])
def test_max_message_bytes_counts_device_memory(duet, device):
    need(device)

    def receiver(conn):
        with pytest.raises(pinwire.LimitError, match="stays queued"):
            conn.recv(device=device)
        target = put(np.zeros(LARGE, np.uint8), device)
        conn.recv_into(target)
        assert holds(target, pattern(LARGE))

    duet(sends(device, LARGE), receiver, max_message_bytes=LARGE - 1)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("copy", [False, True])
def test_a_workers_slot_is_uploaded_as_it_lies_and_then_comes_back(duet, device, copy):
    need(device)

    def worker(conn):
        pool = pinwire.Pool(MIB, "uint8", 1)
        for seed in range(6):
            slot = pool.get(PATIENCE)
            slot[:] = pattern(MIB, seed)
            conn.send({"batch": slot}, copy=copy)
            del slot
        assert not any(one.count("calls") for one in gear.doubles.values())
        meet(conn)

    def trainer(conn):
        target, kept = {"batch": put(np.zeros(MIB, np.uint8), device)}, []
        for seed in range(6):
            request = conn.irecv_into(target) if seed % 2 else conn.irecv(device=device)
            request.wait(PATIENCE)
            kept.append(request.status.value["batch"])
            assert request.status.path == "mapped"
            assert (where(kept[-1]), holds(kept[-1], pattern(MIB, seed))) == (device, True)
        meet(conn)

    duet(worker, trainer)
