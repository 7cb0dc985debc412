"""PyTorch's ways to train in parallel, each against the same steps in one process."""

import copy
import importlib
import time

import pytest
import torch
import torch.distributed as dist
from support import jobs, torch_jobs
from torch import nn
from torch.testing import assert_close

# Importing these takes seconds, so only the process that forks the ranks does it.
MODULES = "fsdp", "tensor", "pipelining", "checkpoint", "algorithms.ddp_comm_hooks"


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def batch_of(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def train(model, share=lambda batch: batch):
    for step in range(3):
        model(share(batch_of(step))).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
    return list(model.parameters())


def ddp(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    for options in {}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}:
        model = nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=1e-4, **options)
        if options:
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        assert_close(train(model, lambda batch: batch.chunk(size)[rank]), train(make_model()))

    table = nn.parallel.DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
    table(torch.tensor([rank, 3])).sum().backward()
    assert table.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 1]


def fsdp_and_checkpoints(rank, size, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = make_model()
        for module in model[0], model[2], model:
            fully_shard(module)
        return model

    model, wanted = sharded(), train(make_model())
    trained = train(model, lambda batch: batch.chunk(size)[rank])
    assert_close([parameter.full_tensor() for parameter in trained], wanted)
    dcp.save(model.state_dict(), checkpoint_id=folder / "blocking")
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "posted").result()
    for name in "blocking", "posted":
        dcp.load(state := sharded().state_dict(), checkpoint_id=folder / name)
        assert_close([tensor.full_tensor() for tensor in state.values()], wanted)


def dtensor(rank, size):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh, left, right = init_device_mesh("cpu", (1, size)), batch_of(0), batch_of(1).T
    product = distribute_tensor(left, mesh, [Replicate(), Shard(1)]) @ distribute_tensor(
        right, mesh, [Replicate(), Shard(0)]
    )
    assert_close(product.full_tensor(), left @ right)
    rows = product.redistribute(placements=[Replicate(), Shard(0)])
    columns = rows.redistribute(placements=[Replicate(), Shard(1)])
    assert_close(columns.to_local(), (left @ right).chunk(size, 1)[rank])

    pending = functional.all_to_all_single(
        torch.arange(2.0) + 2 * rank, None, None, dist.group.WORLD
    )
    dist.all_reduce(pending)
    assert pending.tolist() == [1, 5]
    with pytest.raises(TypeError, match="cannot send a DTensor"):
        dist.all_reduce(rows)


def pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    whole, batch, targets = make_model(), batch_of(0), batch_of(1)[:, :3]
    part = copy.deepcopy(whole[:2] if rank == 0 else whole[2:])
    stage = PipelineStage(part, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(batch) if rank == 0 else schedule.step(target=targets)
    nn.functional.mse_loss(whole(batch), targets).backward()
    assert_close(next(part.parameters()).grad, whole[2 * rank].weight.grad)


def death(rank, size):
    model = nn.parallel.DistributedDataParallel(make_model())
    loss = model(batch_of(0)).sum()
    dist.barrier()
    if rank == 1:
        time.sleep(0.1)
        jobs.die()
    with pytest.raises(RuntimeError, match=r"PeerLostError: process group 0 .*rank 1"):
        loss.backward()


def test_parallel_training_gives_the_weights_of_one_process(cleanup, tmp_path):
    def import_all():
        for name in MODULES:
            importlib.import_module(f"torch.distributed.{name}")
        importlib.import_module("torch._dynamo")

    def on_both_layouts():
        import_all()
        for layout in 2, "ab":

            def fsdp(rank, size, folder=tmp_path / str(layout)):
                fsdp_and_checkpoints(rank, size, folder)

            torch_jobs.run(cleanup, layout, ddp, fsdp, dtensor, pipeline, death, killed=[1])

    torch_jobs.in_child(cleanup, on_both_layouts)
