"""`pinwire.torch`: the back end beside gloo, and the data loader beside PyTorch's."""

import copy
import functools
import statistics
import time

from benchmarks.examples import loader
from benchmarks.groups.examples import BOTH_CORES, DATA_LOADER
from benchmarks.harness.checks import expect
from benchmarks.harness.peers import GLOO, PLAIN, Peer
from benchmarks.harness.rows import KIB, MIB, Entry, Group, Row, at_most, size_text, slug

BACKEND = Peer("pinwire", "torch_backend:Backend", ("pinwire", "torch"))
LAYERS, WIDTH, BATCH = 24, 1024, 8  # 25.2 million parameters


def all_reduce(link, count, size):
    """Zeros are timed, since any other sum would overflow. Other values are checked after."""
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(size // 4)

    def loop(count):
        for _ in range(count):
            dist.all_reduce(tensor)

    loop(1 + count // 10)
    figures = link.timed(lambda: loop(count), count)
    values = torch.arange(len(tensor), dtype=torch.float32)
    dist.all_reduce(tensor.add_(values, alpha=1 + link.rank))
    expect(torch.equal(tensor, 3 * values))
    return figures


@functools.cache
def _model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    )


def ddp_step(link, count, **options):
    """Steps with and without DDP take turns, and both ranks make each at the same time."""
    import torch

    alone = copy.deepcopy(_model())
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), **options)
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(link.rank))

    def timed_step(model, optimizer):
        start = link.barrier()
        optimizer.zero_grad(set_to_none=False)  # so that no step pays for new pages
        model(inputs).square().mean().backward()
        optimizer.step()
        elapsed = time.monotonic() - start
        return max(elapsed, link.exchange(elapsed))

    pairs = [(model, torch.optim.SGD(model.parameters(), lr=0.01)) for model in (shared, alone)]
    times = [[timed_step(*pair) for pair in pairs] for _ in range(2 + count)]
    sums = [parameter.double().sum().item() for parameter in shared.parameters()]
    expect(sums == link.exchange(sums))
    expect(sums != [parameter.double().sum().item() for parameter in alone.parameters()])
    # DDP makes its buckets again after the first step.
    return {"seconds": statistics.median(both - one for both, one in times[2:])}


def all_reduce_row(size, target):
    ours, theirs = (Entry(peer, all_reduce, size=size) for peer in (BACKEND, GLOO))
    return Row(f"torch-sum-{slug(size)}", size_text(size), ours, at_most(target), {"gloo": theirs})


def ddp_row(name, title, **options):
    ours, theirs = (Entry(peer, ddp_step, **options) for peer in (BACKEND, GLOO))
    return Row(name, title, ours, at_most(0.33), {"gloo": theirs}, count=5, rounds=5)


def loader_row():
    rivals = {
        f"DataLoader, prefetch {prefetch}": Entry(
            DATA_LOADER, loader.load_torch, side=256, workers=2, prefetch=prefetch
        )
        for prefetch in (1, 2)
    }
    return Row(
        "torch-loader",
        "36 MiB batches from 2 workers",
        Entry(PLAIN, loader.load_pinwire, side=256, workers=2),
        at_most(0.33),
        rivals,
        placement=BOTH_CORES,
        count=64,
        rounds=3,
    )


GROUPS = [
    Group(
        "torch",
        "`dist.all_reduce` of float32 between two ranks",
        [all_reduce_row(4 * KIB, 0.05), all_reduce_row(16 * MIB, 0.2)],
    ),
    Group(
        "torch",
        "A DDP step of 25 million parameters: the time beyond the same step alone",
        [
            ddp_row("torch-ddp", "DDP's defaults"),
            ddp_row("torch-ddp-views", "gradient_as_bucket_view", gradient_as_bucket_view=True),
        ],
    ),
    Group("torch", "`pinwire.torch.DataLoader`: time for a batch", [loader_row()]),
]
