"""The calls of `torch.distributed`, on one host and across two."""

import functools
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from support import torch_jobs
from support.peers import eventually
from torch.distributed import ReduceOp

import pinwire.torch

FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def of(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of adding gives the same bits."""
    high = 2 if dtype is torch.bool else 5
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def total(size, *shape):
    return sum(of(rank, *shape) for rank in range(size))


def same(got, wanted):
    torch_jobs.assert_same(got, wanted, layouts=False)


def both_forms(check):
    """Gives the check a `call`, which makes a collective blocking, then posted, then by future."""

    def blocking(function, *args, **keywords):
        function(*args, **keywords)

    def posted(function, *args, **keywords):
        work = function(*args, async_op=True, **keywords)
        assert work.wait() and work.is_completed() and work.exception() is None

    def by_future(function, *args, **keywords):
        function(*args, async_op=True, **keywords).get_future().wait()

    return lambda rank, size: [check(rank, size, call) for call in (blocking, posted, by_future)]


@both_forms
def reductions(rank, size, call):
    for op, fold in FOLDS.items():
        is_bitwise = "bitwise" in fold.__name__
        for dtype in (torch.int64, torch.bool, *(() if is_bitwise else (torch.bfloat16,))):
            call(dist.all_reduce, tensor := of(rank, 9, dtype=dtype), op)
            same(tensor, functools.reduce(fold, [of(r, 9, dtype=dtype) for r in range(size)]))
    call(dist.all_reduce, tensor := of(rank, 700, 300).T)
    same(tensor, total(size, 700, 300).T)
    call(dist.all_reduce, tensor := of(rank, 5) * size, ReduceOp.AVG)
    same(tensor, total(size, 5))
    call(dist.all_reduce, tensor := of(rank, 5), dist._make_nccl_premul_sum(0.5))
    same(tensor, total(size, 5) / 2)
    call(dist.all_reduce, tensor := of(rank, 5) * 1j)
    same(tensor, total(size, 5) * 1j)
    call(dist.all_reduce, tensor := of(rank, 4, 3).to_sparse(1))
    same(tensor.to_dense(), total(size, 4, 3))
    call(dist.reduce, tensor := of(rank, 5), 1)
    same(tensor, total(size, 5) if rank == 1 else of(rank, 5))

    source, out = of(rank, 2 * size, 3), torch.empty(2, 3)
    call(dist.reduce_scatter_single, out, source, dist._make_nccl_premul_sum(2.0))
    same(out, 2 * total(size, 2 * size, 3).chunk(size)[rank])
    same(source, of(rank, 2 * size, 3))
    for rows in [2] * size, [2 * size - 1, 1] + [0] * (size - 2):
        call(dist.reduce_scatter, out := torch.empty(rows[rank], 3), list(source.split(rows)))
        same(out, total(size, 2 * size, 3).split(rows)[rank])


@both_forms
def movements(rank, size, call):
    everyone = [of(r, 2, 3) for r in range(size)]
    call(dist.broadcast, tensor := of(rank, 2, 3), 1)
    same(tensor, everyone[1])
    call(dist.all_gather, outs := [torch.empty(r, 2) for r in range(size)], of(rank, rank, 2))
    same(outs, [of(r, r, 2) for r in range(size)])
    for whole in torch.cat(everyone), torch.stack(everyone):
        call(dist.all_gather_single, out := torch.empty_like(whole), everyone[rank])
        same(out, whole)
    out = torch.zeros(size, 2, 3)
    call(dist.all_gather_single, out, out[rank].copy_(everyone[rank]))  # in place, as FSDP does
    same(out, torch.stack(everyone))
    outs = [torch.empty(2, 3) for _ in range(size)] if rank == 1 else None
    call(dist.gather, everyone[rank], outs, 1)
    same(outs, everyone if rank == 1 else None)
    call(dist.scatter, out := torch.empty(2, 3), everyone if rank == 1 else None, 1)
    same(out, everyone[rank])

    def piece(sender, receiver):
        return of(10 * sender + receiver, sender + 2 * receiver, 2)

    sent, due = [piece(rank, r) for r in range(size)], [piece(r, rank) for r in range(size)]
    call(dist.all_to_all, outs := [torch.empty_like(one) for one in due], sent)
    same(outs, due)
    out, rows = torch.empty_like(torch.cat(due)), [list(map(len, one)) for one in (due, sent)]
    call(dist.all_to_all_single, out, torch.cat(sent), *rows)
    same(out, torch.cat(due))
    call(dist.all_to_all_single, out := torch.empty(size), of(rank, size))
    same(out, torch.stack([of(r, size)[rank] for r in range(size)]))
    call(dist.barrier)


def coalesced(rank, size):
    tensors = [of(rank, 3), of(rank, 2, 2)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    same(tensors, [total(size, 3), total(size, 2, 2)])
    outs = [[torch.empty(3), torch.empty(1)] for _ in range(size)]
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        dist.all_gather_coalesced(outs, [of(rank, 3), of(rank, 1)])
    same(outs, [[of(r, 3), of(r, 1)] for r in range(size)])


def methods_of_the_group(rank, size):
    world = dist.group.WORLD
    same(world.allreduce(of(rank, 3)).get_future().wait(), [total(size, 3)])
    same(world.allreduce([torch.tensor(rank)], op=ReduceOp.MAX).result(), [torch.tensor(size - 1)])
    same(world.broadcast(of(rank, 3), 1).result(), [of(1, 3)])
    world.gather_single(out := torch.empty(3 * size), of(rank, 3)).wait()
    if rank == 0:
        same(out, torch.cat([of(r, 3) for r in range(size)]))
    assert not world._get_backend(torch.device("cpu")).supports_coalescing  # PyTorch 2.14 asks
    assert (world.name(), world.group_desc, dist.get_backend()) == (
        "pinwire",
        "default_pg",
        "pinwire",
    )


def objects(rank, size):
    dist.all_gather_object(found := [None] * size, {"rank": "x" * rank})
    assert found == [{"rank": "x" * r} for r in range(size)]
    dist.broadcast_object_list(found := [rank, range(rank)], 1)
    assert found == [1, range(1)]
    dist.scatter_object_list(found := [None], list("abc") if rank == 0 else None)
    assert found == ["abc"[rank]]
    dist.gather_object(rank, found := [None] * size if rank == 2 else None, 2)
    assert found == ([0, 1, 2] if rank == 2 else None)


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sending = [dist.isend(of(rank + tag, 300, 200), after, tag=tag) for tag in (1, 2)]
    for tag, out in (2, torch.empty(200, 300).T), (1, torch.empty(60_000)):
        assert dist.recv(out, before, tag=tag) == before
        same(out.reshape(300, 200), of(before + tag, 300, 200))
    ring = [dist.P2POp(dist.isend, of(rank, 60_000), after), dist.P2POp(dist.irecv, out, before)]
    for work in sending + dist.batch_isend_irecv(ring):
        work.wait()
    same(out, of(before, 60_000))

    if rank == 0:  # the large sends end only if these receives go on while nobody waits for them
        outs = [torch.empty(60_000) for _ in range(2 * size - 2)]
        works = [dist.irecv(out, tag=7) for out in outs]
        dist.barrier()
        for sender in range(1, size):
            got = [out for out, w in zip(outs, works, strict=True) if w._source_rank() == sender]
            same(got, [of(sender, 60_000), of(-sender, 60_000)])
    else:
        dist.send(of(rank, 60_000), 0, tag=7)
        dist.send(of(-rank, 60_000), 0, tag=7)
        dist.barrier()


def subgroups(rank, size):
    for ranks in [1, 2], [0, 2], [0, 1], [2]:
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(tensor := of(rank, 4), group=group)
            same(tensor, sum(of(r, 4) for r in ranks))
            if len(ranks) == 2 and rank == ranks[0]:
                assert dist.recv(tensor, group=group) == ranks[1]
            elif len(ranks) == 2:
                dist.send(tensor, ranks[0], group)
            dist.destroy_process_group(group)


def autograd_is_left_alone(rank, size):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    dist.broadcast(saved, 0)
    dist.all_reduce(weight, async_op=True).wait()
    loss.backward()
    assert (weight._version, saved._version, weight[0].item()) == (0, 0, size)
    saved.untyped_storage().resize_(0)  # as FSDP does
    with torch.inference_mode():
        inputs = [of(r, 2) for r in range(size)] if rank == 0 else None
        dist.scatter(out := torch.empty(2), inputs, async_op=True).get_future().wait()
    same(out, of(rank, 2))


def posted_calls_go_on_alone(rank, size):
    """Rank 0 is early, so its calls are still pending when their futures are made."""

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    if rank != 0:
        dist.recv(torch.empty(1), 0)
    dist.scatter(
        out := torch.zeros(1), [torch.ones(1)] * size if rank == 1 else None, 1, None, True
    )
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
    if rank == 0:
        assert not future.done()
        for other in range(1, size):
            dist.send(torch.empty(1), other)
    same(future.wait(), [torch.full([2], float(size * size))])
    assert eventually(lambda: out.item() == 1)


def a_finished_call_holds_no_tensor(rank, size):
    dist.all_reduce(tensor := torch.ones(3), async_op=True).wait()
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is None


def a_rank_can_fork_a_loader(rank, size):
    for batch in pinwire.torch.DataLoader(torch.ones(2, 100_000), num_workers=1):
        dist.all_reduce(batch)
        assert (batch == size).all()


def threads_take_turns(rank, size):
    tensors = [torch.ones(1000) for _ in range(4)]
    threads = [threading.Thread(target=dist.all_reduce, args=[tensor]) for tensor in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(tensors, [torch.full([1000], float(size))] * 4)


def refusals_by_all_break_nothing(rank, size):
    with pytest.raises(TypeError, match="'avg' does not suit"):
        dist.all_reduce(torch.tensor([1]), ReduceOp.AVG)
    with pytest.raises(ValueError, match=r"shape \[4\] does not hold one share of shape \[2\]"):
        dist.all_gather_single(torch.empty(4), torch.empty(2))
    with pytest.raises(ValueError, match="cannot split 4 rows equally among 3 ranks"):
        dist.all_to_all_single(torch.empty(4), torch.empty(4))
    with pytest.raises(pinwire.MismatchError, match=r"rank 0 sent a tensor of torch.float32 \[2\]"):
        dist.scatter(torch.empty(3), [torch.empty(2)] * size if rank == 0 else None)
    dist.barrier()


@pytest.mark.parametrize("has_key", [True, False])
def test_it_encrypts_and_warns_of_a_key_in_the_store(cleanup, monkeypatch, has_key):
    def run(rank, join):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            join()
        warned = any("set PINWIRE_AUTHKEY" in str(one.message) for one in caught)
        assert warned == (rank == 0 and not has_key)
        assert dist.group.WORLD._group.stats()["encrypted"]
        movements(rank, 2)
        dist.destroy_process_group()

    monkeypatch.setenv("PINWIRE_ENCRYPT", "yes")
    monkeypatch.setenv("PINWIRE_AUTHKEY", "key" if has_key else "")
    torch_jobs.fork_ranks(cleanup, "ab", run)


@pytest.mark.parametrize("layout", [3, "abb"])
def test_every_call_gives_the_right_values(cleanup, layout):
    def spans_its_hosts(rank, size):
        assert dist.group.WORLD._group.stats()["hosts"] == (1 if layout == 3 else 2)

    torch_jobs.run(
        cleanup,
        layout,
        spans_its_hosts,
        reductions,
        movements,
        coalesced,
        methods_of_the_group,
        objects,
        messages,
        subgroups,
        autograd_is_left_alone,
        posted_calls_go_on_alone,
        a_finished_call_holds_no_tensor,
        a_rank_can_fork_a_loader,
        threads_take_turns,
        refusals_by_all_break_nothing,
    )
