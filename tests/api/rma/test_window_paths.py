"""Each path of a read and a write on one host, in host memory and on the doubles."""

import errno
import itertools
import sys

import numpy as np
import pytest
from support import seccomp
from support.doubles import Double, checked, isolated
from support.peers import PATIENCE
from support.stage import same
from support.windows import blocks, every_verb, in_memory, opened, shuffled, spawn_owner

import pinwire
from pinwire.memory import open_domain


@every_verb
@pytest.mark.parametrize(
    ("memory", "cma", "path"),
    [
        ("private", "get", "cma-get"),
        ("private", "put", "cma-put"),
        ("private", "off", "stream"),
        ("shared", "auto", "mapped"),
    ],
)
def test_the_path_follows_the_source(wire, verb, memory, cma, path):
    source, target = in_memory(blocks(1500), memory), in_memory(blocks(1500, 1), memory)
    rows, local_rows = shuffled(1500), shuffled(1500, 1)
    theirs, ours = (source, target) if verb == "read" else (target, source)
    _, remote = opened(wire.pair(cma=cma), theirs)
    assert getattr(remote, verb)(ours, rows, local_rows).path == path
    assert same(theirs[rows], ours[local_rows]) and same(source, blocks(1500))


def test_small_reads_are_eager(wire):
    _, remote = opened(wire.pair(), blocks(50, size=1024))
    local = blocks(50, 1, 1024)
    assert [remote.read(local, slice(count)).path for count in (1, 50)] == ["inline", "eager"]


@pytest.mark.parametrize("memory", ["private", "shared"])
def test_a_hundred_thousand_blocks_are_one_call(wire, memory):
    pool, local = in_memory(blocks(100_000, size=64), memory), blocks(100_000, 1, 64)
    _, remote = opened(wire.pair(), pool)
    rows, local_rows = shuffled(100_000), shuffled(100_000, 1)
    remote.read(local, rows, local_rows)
    assert same(local[local_rows], pool[rows])
    remote.write(local, local_rows, local_rows)
    assert same(local, pool)


def test_a_hundred_thousand_large_blocks_take_no_python_each(wire):
    pool, calls = blocks(1024, size=16 << 10), []
    local = np.empty((100_000, 16 << 10), np.uint8)
    _, remote, _ = spawn_owner(wire, pool)
    rows, local_rows = shuffled(100_000) % len(pool), shuffled(100_000, 1)
    sys.setprofile(lambda *_: calls.append(1))
    try:
        status = remote.read(local, rows, local_rows)
    finally:
        sys.setprofile(None)
    assert status.nbytes == local.nbytes and 0 < len(calls) < 1000
    assert same(local[:, ::4095][local_rows], pool[:, ::4095][rows])


def test_cma_takes_blocks_in_batches_and_merges_neighbours(wire):
    def read():
        _, remote, owner = spawn_owner(wire, blocks(4096, size=1024), cma="get")
        local, calls, counts = blocks(4096, 1, 1024), [], []
        remote.read(local)
        seccomp.before_each("process_vm_readv", lambda: calls.append(1))
        for rows in shuffled(4096), (shuffled(32)[:, None] * 128 + np.arange(128)).ravel():
            remote.read(local, rows)
            assert same(local, blocks(4096, size=1024)[rows])
            counts.append(len(calls))
            calls.clear()
        assert counts[0] <= 16 and counts[1] <= 2
        owner.kill()

    wire.fork(read).finish()


@every_verb
@pytest.mark.parametrize("strict", [False, True])
def test_without_cma_a_transfer_says_why_or_raises(wire, verb, strict):
    def run():
        seccomp.deny(errno.EPERM, "process_vm_readv", "process_vm_writev")
        ends, pool, local = wire.pair(cma="get", strict=strict), blocks(100), blocks(100, 1)
        move = getattr(opened(ends, pool)[1], verb)
        if strict:
            with pytest.raises(pinwire.UnavailableError, match="not permitted"):
                move(local)
            assert same(pool, blocks(100)) and same(local, blocks(100, 1))
            move(local, [0])
            assert same(pool[0], local[0])
        else:
            assert move(local).path == "stream" and same(pool, local)
            assert ["not permitted" in reason for reason in ends[1].stats()["fallbacks"]] == [True]

    wire.fork(run).finish()


def on(device, array):
    if device in ("private", "shared"):
        return in_memory(array, device)
    tensor = pinwire.empty(array.shape, array.dtype, device=device)
    with open_domain(device) as domain:
        domain.copy(tensor, array)
    return tensor


def values(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


def exchange(remote, pools, devices, count):
    """Reads rows along axis 1, writes them back reversed, and returns both paths."""
    rows, local_rows = shuffled(pools[0].shape[1])[:count], shuffled(count + 3, 1)[:count]
    blank = np.zeros((2, count + 3, pools[0].shape[2]), np.uint8)
    local = [on(device, blank) for device in devices]
    first = remote.read(local, rows, local_rows, timeout=PATIENCE)
    second = remote.write(local, rows[::-1], local_rows, timeout=PATIENCE)
    for pool, got in zip(pools, local, strict=True):
        blank[:, local_rows] = pool[:, rows]
        assert same(values(got), blank)
        pool[:, rows[::-1]] = blank[:, local_rows]
    after = [np.zeros_like(pool) for pool in pools]
    remote.read(after, timeout=PATIENCE)
    assert all(map(same, after, pools))
    return first.path, second.path


def some_pools(rows=80):
    return [blocks(2 * rows, seed).reshape(2, rows, -1) for seed in (0, 1)]


def own_on_device(conn, kind, make, rows):
    Double(kind)
    conn.send(conn.expose(list(map(make, some_pools(rows))), axis=1, writable=True).key)
    assert list(conn) == []


@pytest.mark.parametrize("kind", ["cuda", "rocm", "neuron"])
@pytest.mark.parametrize("owner", ["device", "private", "shared"])
@isolated
def test_device_pools(wire, kind, owner):
    device = f"{kind}:0"
    theirs = device if owner == "device" else owner
    conn, child = wire.spawn(checked(own_on_device), kind, lambda pool: on(theirs, pool), 80)
    Double(kind)
    remote, pools = conn.open_window(conn.recv(timeout=PATIENCE)), some_pools()
    best = "device-ipc" if owner == "device" and kind != "neuron" else "bounce"
    for count, ours in itertools.product((1, 60, 0), ([device] * 2, ["private", device])):
        paths = exchange(remote, pools, ours, count)
        if count and ours[0] == device and owner != "shared":
            assert paths == (best, best)
    conn.close()
    child.finish()


class Chunks:
    """An array in CUDA's virtual memory, made of allocations of 2 MiB."""

    def __init__(self, array, shareable):
        from support.cuda_user import User

        user = User()
        address = user.allocate_vmm(array.nbytes, 2 << 20, shareable)
        user.write(address, array)
        described = {"shape": array.shape, "typestr": "|u1", "version": 3}
        self.__cuda_array_interface__ = described | {"data": (address, False)}


@pytest.mark.parametrize("shareable", [True, False])
@isolated
def test_pools_that_span_several_allocations(wire, shareable):
    conn, child = wire.spawn(checked(own_on_device), "cuda", lambda x: Chunks(x, shareable), 600)
    Double("cuda")
    remote = conn.open_window(conn.recv(timeout=PATIENCE))
    assert exchange(remote, some_pools(600), ["cuda:0"] * 2, 500) == ("device-ipc", "device-ipc")
    conn.close()
    child.finish()


@every_verb
@isolated
def test_a_failure_of_the_owners_device_reaches_the_peer(wire, verb):
    double = Double("neuron")
    pool, local = on("neuron:0", blocks(100)), blocks(100, 1)
    move = getattr(opened(wire.pair(), pool)[1], verb)
    double.fail(f"nrt_tensor_{verb}", 1)
    with pytest.raises(pinwire.RemoteError, match="owner"):
        move(local, timeout=PATIENCE)
    move(local, timeout=PATIENCE)
    assert same(pool.numpy(), local)


@pytest.mark.parametrize("faults", ["none", "cma_err=1:3:1"])
def test_both_cores_copy_a_large_shared_window(wire, faults):
    near, far = wire.pair(faults=faults)
    pool, local = (pinwire.empty((3000, 4096), "u4") for _ in range(2))
    pool[:], local[:] = np.arange(pool.size, dtype="u4").reshape(pool.shape), 0
    rows = np.random.default_rng(0).permutation(3000)[:2500]
    remote = near.open_window(far.expose(pool, writable=True).key)
    assert remote.read(local, rows, rows).path == "mapped"
    expected = np.zeros_like(pool)
    expected[rows] = pool[rows]
    assert np.array_equal(local, expected)
    expected = pool.copy()
    expected[rows[::-1]] = local[rows]
    assert remote.write(local, rows[::-1], rows).path == "mapped"
    assert np.array_equal(pool, expected)
