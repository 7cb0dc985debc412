"""How many calls a GPU's driver gets, and the kernel that takes the place of many."""

import numpy as np
import pytest
from support import gear
from support.gear import GPUS, LARGE, counting, double, holds, meet, need, on_doubles, tensor
from support.producers import Interface, Producer
from support.stage import MIB, pattern

import pinwire

GPU = "cuda:0"


def view_like(memory, whole, part):
    """The view of device memory that `part` is of the host array `whole`."""
    address = memory.address + part.ctypes.data - whole.ctypes.data
    return Interface(address, *part.shape, typestr=part.dtype.str, strides=part.strides)


@on_doubles
@pytest.mark.parametrize("device", GPUS)
def test_tensors_that_lie_end_to_end_take_one_copy(duet, device):
    data = pattern(2000 * 300)

    def side(conn, memory, call):
        before = double(device).count("copies")
        call([memory[at : at + 300] for at in range(0, data.size, 300)])
        return double(device).count("copies") - before

    def receiver(conn):
        memory = tensor(np.zeros_like(data), device)
        assert side(conn, memory, conn.recv_into) == 1
        assert holds(memory, data)

    duet(lambda conn: side(conn, tensor(data, device), conn.send), receiver)


@pytest.mark.parametrize("device", GPUS)
def test_a_dense_permuted_array_takes_one_copy(duet, device):
    need(device)
    data = pattern(256 * 64 * 9 * 2)

    def channels_last(memory):
        return Producer(
            device, memory.address, 256, 64, 3, 3, dtype="i2", strides=(576, 1, 192, 64)
        )

    def sender(conn):
        memory = tensor(data, device)
        conn.send(channels_last(memory))

    def receiver(conn):
        memory = tensor(np.zeros_like(data), device)
        before = gear.ON_HARDWARE or double(device).count("copies")
        conn.recv_into(channels_last(memory))
        assert gear.ON_HARDWARE or double(device).count("copies") == before + 1
        assert holds(memory, data)

    duet(sender, receiver)


def random_views(seed, source, target):
    """Pairs of views, of every alignment and of many layouts. The targets do not overlap."""
    random = np.random.default_rng(seed)
    for at in range(0, source.size, 1 << 17):
        dtype = np.dtype(random.choice(["u1", "u2", "u4", "u8", "c16"]))
        rows, columns = random.integers(1, 40), random.integers(1, 45)
        if random.integers(8) == 0:
            rows, columns = 1, random.integers(1, 30_000 // dtype.itemsize)

        def view(whole, rows=rows, columns=columns, dtype=dtype, at=at):
            steps = random.choice([1, 1, -1, 2], 2)
            shape = rows * abs(steps[0]), columns * abs(steps[1])
            offset, order = at + random.choice([0, 1, 2, 4, 8, 16]), random.choice(["C", "C", "F"])
            return np.ndarray(shape, dtype, whole, offset, order=order)[:: steps[0], :: steps[1]]

        yield view(source), view(target)


@pytest.mark.parametrize(("origin", "goal"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("compiler", [True, pytest.param(False, marks=on_doubles)])
def test_many_small_arrays_of_any_layout_change_their_own_bytes_alone(duet, origin, goal, compiler):
    need(GPU)
    source, target = pattern(32 * MIB), np.zeros(32 * MIB, np.uint8)
    pairs = list(random_views(1, source, target))

    def views(whole, parts, device):
        if device == "cpu":
            return whole, parts
        memory = tensor(whole, device)
        return memory, [view_like(memory, whole, part) for part in parts]

    def sender(conn):
        _memory, sources = views(source, [pair[0] for pair in pairs], origin)
        with counting("cuLaunchKernel") as launches:
            conn.send(sources)
        assert gear.ON_HARDWARE or bool(launches[0]) == (compiler and goal == "cpu")

    def receiver(conn):
        memory, targets = views(target, [pair[1] for pair in pairs], goal)
        with counting("cuLaunchKernel") as launches:
            conn.recv_into(targets)
        assert gear.ON_HARDWARE or bool(launches[0]) == (compiler and goal == GPU)
        found = gear.get(memory).copy()
        target[:] = 0
        for given, part in pairs:
            part.view(f"V{part.itemsize}")[...] = given.view(f"V{part.itemsize}")
        assert holds(found, target)

    duet(sender, receiver, ({"no_compiler": not compiler},) * 2)


@pytest.mark.parametrize("device", GPUS)
def test_scattered_rows_take_few_calls_and_one_wait(duet, device):
    need(device)
    data = pattern(100_000 * 64).reshape(-1, 64)
    rows = np.random.default_rng(0).permutation(len(data))

    def owner(conn):
        with conn.expose(tensor(data, device)) as window:
            conn.send(window.key)
            meet(conn)

    def reader(conn):
        remote, memory = conn.open_window(conn.recv()), tensor(np.zeros_like(data), device)
        target = Producer(device, memory.address, *data.shape)
        remote.read(target, rows[::-1])
        with counting("calls", "syncs", device=device) as counts:
            remote.read(target, rows)
        assert counts[0] <= len(rows) / 500 and counts[1] <= 1
        assert holds(memory, data[rows])
        meet(conn)

    duet(owner, reader)


@on_doubles
def test_the_driver_is_asked_once_for_all_the_arrays_in_an_allocation(looped):
    @looped
    def _(carry):
        memory = tensor(pattern(LARGE), GPU)
        arrays = [Interface(memory.address + at, 10) for at in range(0, 20_000, 20)]
        carry(arrays, device="cpu")
        with counting("cuPointerGetAttributes", "cuMemGetAddressRange_v2") as counts:
            got = carry(arrays, device="cpu")
        assert sum(counts) <= 5
        assert holds(np.array(got), pattern(LARGE)[:20_000].reshape(-1, 20)[:, :10])


@on_doubles
def test_empty_does_not_hand_out_a_slot_that_a_kernel_still_writes_to(solo):
    @solo
    def _():
        user = gear.user_of(GPU)
        old, _neighbour = (pinwire.empty(MIB, "u1", device=GPU) for _ in range(2))
        address = old.address
        user.fill_later(address, 0, MIB, user.new_stream())
        del old
        new = tensor(pattern(MIB), GPU)
        assert new.address == address
        assert holds(new, pattern(MIB))
