"""Transfers of PyTorch tensors on a real GPU, by `make bench-gpu`."""

import subprocess
import time
from contextlib import contextmanager

import numpy as np

from benchmarks.harness.checks import expect
from benchmarks.harness.peers import PINWIRE_TORCH, TORCH_MP, Peer
from benchmarks.harness.rows import (
    FASTER,
    GIB,
    KIB,
    MIB,
    Entry,
    Group,
    Row,
    Target,
    size_text,
    slug,
    up_to,
)

COPIER = Peer("copy", "base:Link", ("torch",))
TENSORS, TENSOR_BYTES = 18_432, 64 * KIB
ROWS, ROW_BYTES = 100_000, 256
HOSTS = ("cpu", "shared", "pinned")


def obstacle():
    """PyTorch does not start on a double, so no double's time can be reported."""
    import torch

    return None if torch.cuda.is_available() else "PyTorch finds no GPU on this machine"


def setting():
    import torch

    if torch.version.hip:
        return {"GPU": torch.cuda.get_device_name()}
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    return {"GPU and driver": subprocess.check_output(query, text=True).strip()}


def tensor(size, place, value):
    """The place is a device, or one of the kinds of host memory."""
    import torch

    import pinwire

    if place == "shared":
        return torch.from_numpy(pinwire.empty(size, "uint8")).fill_(value)
    if place == "pinned":
        return torch.full((size,), value, dtype=torch.uint8, pin_memory=True)
    return torch.full((size,), value, dtype=torch.uint8, device=place)


def settle(array):
    import torch

    if array.is_cuda:
        torch.cuda.synchronize()


def measure(link, count, step, targets):
    """`targets` are zeroed after the warm-up, and must end up as ones."""
    link.barrier()
    for _ in range(1 + count // 10):
        step()
    for target in targets:
        settle(target.zero_())

    def steps():
        for _ in range(count):
            step()

    figures = link.timed(steps, count)
    expect(all(bool((target == 1).all()) for target in targets))
    return figures


def plain_copy(link, count, size, origin, goal, many=1):
    """In one process and in one piece, with pinned memory on the host."""
    if not link.first:
        return measure(link, count, lambda: None, [])
    source, target = (
        tensor(size * many, "pinned" if place in HOSTS else place, value)
        for place, value in ((origin, 1), (goal, 0))
    )

    def step():
        target.copy_(source, non_blocking=True)
        settle(source if source.is_cuda else target)

    return measure(link, count, step, [target])


def tensors_for(link, size, many, place):
    """Every other block of the allocator's, so that no two tensors can be copied as one."""
    tensors = [tensor(size, place, int(link.first)) for _ in range(2 * many - 1)]
    return {f"layers.{n}.weight": one for n, one in enumerate(tensors[::2])}


def by_pinwire(link, count, size, origin, goal, many=1):
    settle(tensor(1, "cuda", 0))  # both processes use the GPU, as a trainer and its evaluator do
    tensors = tensors_for(link, size, many, origin if link.first else goal)
    message = tensors if many > 1 else next(iter(tensors.values()))
    call = link.conn.send if link.first else link.conn.recv_into
    return measure(link, count, lambda: call(message), [] if link.first else tensors.values())


def by_handles(link, count, size, origin, goal, many=1):
    """The receiver copies from the sender's memory, and says when that may be used again."""
    import torch

    tensors, conn = tensors_for(link, size, many, origin if link.first else goal), link.conn
    arrays = list(tensors.values())

    def send():
        conn.send(tensors)
        conn.recv_bytes()

    def receive():
        torch._foreach_copy_(arrays, list(conn.recv().values()))
        settle(arrays[0])
        conn.send_bytes(b"")

    return measure(link, count, send if link.first else receive, [] if link.first else arrays)


def into_new(link, count, size, handles, busy=False):
    """Each message becomes a new tensor. A `busy` receiver has a kernel running all the while."""
    import torch

    conn, source, last = link.conn, tensor(size, "cuda", 1), []

    def send():
        conn.send(source)
        if handles:
            conn.recv_bytes()

    def receive():
        last[:] = [conn.recv().clone() if handles else conn.recv()]
        if handles:
            torch.cuda.current_stream().synchronize()
            conn.send_bytes(b"")

    step = send if link.first else receive
    step()
    with kernel_running(busy and not link.first):
        figures = measure(link, count, step, [])
    expect(link.first or last[0].equal(source))
    return figures


@contextmanager
def kernel_running(wanted):
    import torch

    stream = torch.cuda.Stream()
    if wanted:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)  # clock cycles: about half a second
    yield
    expect(not wanted or not stream.query())
    stream.synchronize()


def scattered_rows(link, count, handles):
    """The reader has the row numbers on the host, and the pool is shared once."""
    import torch

    conn, rows = link.conn, np.random.default_rng(0).permutation(2 * ROWS)[:ROWS]
    pool = tensor(2 * ROWS * ROW_BYTES, "cuda", 0).view(-1, ROW_BYTES)
    pool[torch.from_numpy(rows)] = 1
    settle(pool)
    if link.first:
        window = None if handles else conn.expose(pool)
        conn.send(pool if handles else window.key)
        figures = measure(link, count, lambda: None, [])
        if window:
            window.close()
        return figures
    target = tensor(ROWS * ROW_BYTES, "cuda", 0).view(-1, ROW_BYTES)
    remote = conn.recv() if handles else conn.open_window(conn.recv())

    def gather():
        settle(torch.index_select(remote, 0, torch.from_numpy(rows).cuda(), out=target))

    return measure(link, count, gather if handles else lambda: remote.read(target, rows), [target])


def inspection(link, count, arrays=None):
    """Posts a receive, which inspects each array of its target, and cancels it."""
    arrays = arrays or list(tensors_for(link, KIB, TENSORS, "cuda").values())
    expect(link.conn.irecv_into(arrays).cancel())
    start = time.thread_time()
    for _ in range(count):
        expect(link.conn.irecv_into(arrays).cancel())
    return {"seconds": (time.thread_time() - start) / count / len(arrays)}


def row(name, title, target, rival, rounds=None, **arguments):
    peer, work = rival
    rivals = {peer.name: Entry(peer, work, **arguments)}
    subject = Entry(PINWIRE_TORCH, by_pinwire, **arguments)
    return Row(name, title, subject, target, rivals, rounds=rounds)


def against_handles(name, title, work, count=None, **arguments):
    rivals = {TORCH_MP.name: Entry(TORCH_MP, work, handles=True, **arguments)}
    subject = Entry(PINWIRE_TORCH, work, handles=False, **arguments)
    return Row(name, title, subject, FASTER, rivals, count=count)


def rate_of(percent):
    return Target(f"≥ {percent}% of its rate", lambda figure, ratio: ratio <= 100 / percent)


def groups(device="cuda"):
    within = {"origin": device, "goal": device}
    copier, handles = (COPIER, plain_copy), (TORCH_MP, by_handles)
    large = (64 * MIB, 256 * MIB, GIB)
    copies = [
        row(f"copy-{slug(size)}", size_text(size), rate_of(90), copier, size=size, **within)
        for size in large
    ]
    crossings = [
        row(
            f"{way}-{host}-{slug(size)}",
            f"{size_text(size)}, {preposition} {'private' if host == 'cpu' else host} memory",
            rate_of(80),
            copier,
            size=size,
            **ends,
        )
        for host, sizes in (("shared", large), ("pinned", large[1:2]), ("cpu", large[1:2]))
        for way, preposition, ends in (
            ("upload", "from", {"origin": host, "goal": device}),
            ("download", "to", {"origin": device, "goal": host}),
        )
        for size in sizes
    ]
    shared = [
        row(f"torch-{slug(size)}", size_text(size), FASTER, handles, size=size, **within)
        for size in (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, *large)
    ]
    model = {"size": TENSOR_BYTES, "many": TENSORS} | within
    shared.append(row("torch-model", "18,432 tensors of 64 KiB", FASTER, handles, 3, **model))
    shared[-1].others = {COPIER.name: Entry(*copier, **model)}
    shared += [
        against_handles("recv-1MiB", "1 MiB, into a new tensor", into_new, size=MIB),
        against_handles("recv-64MiB", "64 MiB, into a new tensor", into_new, size=64 * MIB),
        against_handles(
            "recv-busy", "1 MiB, beside a running kernel", into_new, 50, size=MIB, busy=True
        ),
        against_handles("rows", "100,000 scattered rows of 256 B", scattered_rows),
    ]
    inspect = Entry(PINWIRE_TORCH, inspection)
    host_work = [Row("inspect-torch", "To inspect a tensor", inspect, up_to(2e-6, "2 µs"), count=3)]
    return [
        Group("gpu-copy", "Device to device, one way, against a plain copy", copies),
        Group("gpu-host", "Between host and device, against a pinned copy", crossings),
        Group("gpu-torch", "Device to device, one way, against torch.multiprocessing", shared),
        Group("gpu-inspect", "The processor's time for each tensor of a message", host_work),
    ]
