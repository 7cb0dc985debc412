"""Transfers of PyTorch tensors on a real GPU, by `make bench-gpu`."""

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
)

COPIER = Peer("copy", "base:Link", ("torch",))
TENSORS, TENSOR_BYTES = 18_432, 64 * KIB


def obstacle():
    """PyTorch does not start on a double, so no double's time can be reported."""
    import torch

    return None if torch.cuda.is_available() else "PyTorch finds no GPU on this machine"


def tensor(size, device, value):
    import torch

    return torch.full((size,), value, dtype=torch.uint8, device=device)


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


def plain_copy(link, count, size, origin, goal):
    """In one process, with pinned memory on the host."""
    if not link.first:
        return measure(link, count, lambda: None, [])
    source, target = tensor(size, origin, 1), tensor(size, goal, 0)
    if origin != goal:
        source, target = (one if one.is_cuda else one.pin_memory() for one in (source, target))

    def step():
        target.copy_(source, non_blocking=True)
        settle(source if source.is_cuda else target)

    return measure(link, count, step, [target])


def tensors_for(link, size, many, device):
    return {f"layers.{n}.weight": tensor(size, device, int(link.first)) for n in range(many)}


def by_pinwire(link, count, size, origin, goal, many=1):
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


def row(name, title, target, rival, rounds=None, **arguments):
    peer, work = rival
    rivals = {peer.name: Entry(peer, work, **arguments)}
    subject = Entry(PINWIRE_TORCH, by_pinwire, **arguments)
    return Row(name, title, subject, target, rivals, rounds=rounds)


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
            f"{way}-{slug(size)}",
            f"{size_text(size)}, {way}",
            rate_of(80),
            copier,
            size=size,
            **ends,
        )
        for way, ends in (
            ("upload", {"origin": "cpu", "goal": device}),
            ("download", {"origin": device, "goal": "cpu"}),
        )
        for size in large
    ]
    shared = [
        row(f"torch-{slug(size)}", size_text(size), FASTER, handles, size=size, **within)
        for size in (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, *large)
    ]
    model = {"size": TENSOR_BYTES, "many": TENSORS} | within
    shared.append(row("torch-model", "18,432 tensors of 64 KiB", FASTER, handles, 3, **model))
    return [
        Group("gpu-copy", "Device to device, one way, against a plain copy", copies),
        Group("gpu-host", "Between host and device, against a pinned copy", crossings),
        Group("gpu-torch", "Device to device, one way, against torch.multiprocessing", shared),
    ]
