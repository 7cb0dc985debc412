"""Data-parallel training with PyTorch's DDP, on pinwire and then on gloo, to the same loss.

The two differ only in the name that `init_process_group` is given. Run this by itself for two
ranks, or under `torchrun` for any number, on any hosts.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import pinwire.torch  # noqa: F401 (registers the back end)


def train(group, width, steps):
    """Returns the loss of each step, averaged over the ranks, and the seconds for a step."""
    torch.manual_seed(0)
    teacher = torch.randn(width, 8) / width**0.5
    layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, 8))
    model = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())  # each rank has its own data
    inputs, losses, start = torch.randn(16, width), torch.empty(steps), time.perf_counter()
    for step in range(steps):
        loss = nn.functional.mse_loss(model(inputs), inputs @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step] = loss.item()
    seconds = (time.perf_counter() - start) / steps
    dist.all_reduce(losses, group=group)
    return losses / dist.get_world_size(), seconds


def work(width, steps, **rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("pinwire", **rendezvous)
    losses, ours = train(dist.group.WORLD, width, steps)
    wanted, theirs = train(dist.new_group(backend="gloo"), width, steps)

    torch.testing.assert_close(losses, wanted)
    assert losses[-1] < losses[0] / 2, "the model must learn"
    if dist.get_rank() == 0:
        print(
            f"{steps} steps checked: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as on "
            f"gloo. A step took {1e3 * ours:.1f} ms, and {1e3 * theirs:.1f} ms on gloo"
        )
    dist.destroy_process_group()


def main(width, steps, size=2):
    if "RANK" in os.environ:  # torchrun has started the ranks
        return work(width, steps)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        where = {"init_method": f"file://{folder}/store", "world_size": size}
        ranks = [
            context.Process(target=work, args=[width, steps], kwargs=where | {"rank": rank})
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    assert not any(process.exitcode for process in ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a small model")
    main(width=64 if parser.parse_args().small else 2048, steps=40)
