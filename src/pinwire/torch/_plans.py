"""Turns each of PyTorch's collectives into calls of a group."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from pinwire import Group
from pinwire.torch._errors import MismatchError
from pinwire.torch._tensors import only, plain

_OPS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}


class Plan(NamedTuple):
    method: str  # of the group, in its blocking form
    calls: list[tuple[Any, ...]]  # the arguments of each call
    outputs: list[Tensor]  # the value of the future
    root: int | None = None
    finish: Callable[[Any], None] | None = None  # is given the last call's result


def barrier(group: Group, opts: Any) -> Plan:
    return Plan("barrier", [()], [])


def allreduce(group: Group, opts: Any, tensors: list[Tensor]) -> Plan:
    tensor = only(tensors)
    if tensor.is_sparse:
        return _sparse_allreduce(tensor, opts.reduceOp)
    return Plan("allreduce", [_operand(plain(tensor), opts.reduceOp, True)], [tensor])


def allreduce_coalesced(group: Group, opts: Any, tensors: list[Tensor]) -> Plan:
    by_op: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        operand, op = _operand(plain(tensor), opts.reduceOp, True)
        by_op.setdefault(op, []).append(operand)
    return Plan("allreduce", [(operands, op) for op, operands in by_op.items()], list(tensors))


def reduce(group: Group, opts: Any, tensors: list[Tensor]) -> Plan:
    tensor, root = only(tensors), opts.rootRank
    call = _operand(plain(tensor), opts.reduceOp, group.rank == root)
    return Plan("reduce", [call], [tensor], root)


def broadcast(group: Group, opts: Any, tensors: list[Tensor]) -> Plan:
    tensor = only(tensors)
    return Plan("broadcast_into", [(plain(tensor),)], [tensor], opts.rootRank)


def allgather(group: Group, opts: Any, lists: list[list[Tensor]], inputs: list[Tensor]) -> Plan:
    outputs = _one_for_each_rank(group, lists)
    call = plain(only(inputs)), [plain(output) for output in outputs]
    return Plan("allgather_into", [call], outputs)


def allgather_coalesced(
    group: Group, opts: Any, lists: list[list[Tensor]], inputs: list[Tensor]
) -> Plan:
    if len(lists) != group.size or any(len(outputs) != len(inputs) for outputs in lists):
        raise ValueError(
            f"the outputs must be {group.size} lists, one for each rank, of {len(inputs)} tensors"
        )
    calls: list[tuple[Any, ...]] = [
        (plain(tensor), [plain(outputs[index]) for outputs in lists])
        for index, tensor in enumerate(inputs)
    ]
    return Plan("allgather_into", calls, [output for outputs in lists for output in outputs])


def allgather_single(group: Group, opts: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Plan:
    calls: list[tuple[Any, ...]] = []
    for whole, share in zip(map(plain, outputs), map(plain, inputs), strict=True):
        _check_shares(group, whole, share)
        if whole.is_contiguous():
            whole = whole.view(group.size, *share.shape)
        calls.append((share, whole))
    return Plan("allgather_into", calls, list(outputs))


def reduce_scatter(
    group: Group, opts: Any, outputs: list[Tensor], lists: list[list[Tensor]]
) -> Plan:
    output, inputs = only(outputs), [plain(one) for one in _one_for_each_rank(group, lists)]
    _check_fit(inputs[group.rank], output, "this rank's input")
    whole, op = _operand(torch.cat([one.reshape(-1) for one in inputs]), opts.reduceOp, True)
    sizes = [one.numel() for one in inputs]
    if len(set(sizes)) == 1:
        call = whole.view(group.size, *output.shape), plain(output)[None], op
        return Plan("reduce_scatter", [call], [output])

    def finish(_: object) -> None:
        _fill(output, whole.split_with_sizes(sizes)[group.rank], group.rank)

    return Plan("allreduce", [(whole, op)], [output], finish=finish)


def reduce_scatter_single(
    group: Group, opts: Any, outputs: list[Tensor], inputs: list[Tensor]
) -> Plan:
    calls: list[tuple[Any, ...]] = []
    for share, whole in zip(map(plain, outputs), map(plain, inputs), strict=True):
        _check_shares(group, whole, share)
        whole, op = _operand(whole.reshape(group.size, *share.shape), opts.reduceOp, False)
        calls.append((whole, share[None], op))
    return Plan("reduce_scatter", calls, list(outputs))


def gather(group: Group, opts: Any, lists: list[list[Tensor]], inputs: list[Tensor]) -> Plan:
    outputs = _one_for_each_rank(group, lists) if group.rank == opts.rootRank else []

    def finish(gathered: list[Tensor]) -> None:
        for rank, output in enumerate(outputs):
            _fill(output, gathered[rank], rank)

    return Plan("gather", [(plain(only(inputs)),)], outputs, opts.rootRank, finish)


def gather_single(group: Group, opts: Any, output: Tensor, source: Tensor) -> Plan:
    shares = []
    if group.rank == opts.rootRank:
        _check_shares(group, output, source)
        shares = list(plain(output).view(group.size, *source.shape))
    return gather(group, opts, [shares], [source])._replace(outputs=[output])


def scatter(group: Group, opts: Any, outputs: list[Tensor], lists: list[list[Tensor]]) -> Plan:
    output, root, inputs = only(outputs), opts.rootRank, None
    if group.rank == root:
        inputs = [plain(one) for one in _one_for_each_rank(group, lists)]
    return Plan("scatter", [(inputs,)], [output], root, lambda share: _fill(output, share, root))


def alltoall(group: Group, opts: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Plan:
    call = [plain(one) for one in inputs], [plain(one) for one in outputs]
    return Plan("alltoall_into", [call], list(outputs))


def alltoall_single(
    group: Group,
    opts: Any,
    output: Tensor,
    source: Tensor,
    output_rows: Sequence[int],
    source_rows: Sequence[int],
) -> Plan:
    if not output.is_contiguous():
        raise ValueError("the output of all_to_all_single must be contiguous")
    call = _split(group, plain(source), source_rows), _split(group, plain(output), output_rows)
    return Plan("alltoall_into", [call], [output])


def _sparse_allreduce(tensor: Tensor, op: ReduceOp) -> Plan:
    if hash(op) != ReduceOp.SUM.value:
        raise ValueError("a sparse tensor can only be reduced with ReduceOp.SUM")
    own = tensor.detach().coalesce()

    def finish(parts: list[tuple[torch.Size, Tensor, Tensor]]) -> None:
        for rank, (shape, _, values) in enumerate(parts):
            if (shape, values.dtype) != (own.shape, own.dtype):
                raise _mismatch(rank, f"a sparse tensor of {values.dtype} {list(shape)}", own)
        indices = torch.cat([part[1] for part in parts], 1)
        values = torch.cat([part[2] for part in parts])
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    call = ((own.shape, own.indices(), own.values()),)
    return Plan("allgather", [call], [tensor], finish=finish)


def _operand(tensor: Tensor, op: ReduceOp, may_write: bool) -> tuple[Tensor, str]:
    """Returns the tensor to reduce, and the group's name for the operation."""
    name = _OPS.get(hash(op))  # the quickest way to an operation's number
    if name is None:
        if hash(op) != ReduceOp.PREMUL_SUM.value:
            raise ValueError(f"pinwire has no reduction for {op}")
        factor = op.__getstate__()[1]  # type: ignore[index]
        return tensor.mul_(factor) if may_write else tensor * factor, "sum"
    return tensor, "bor" if name == "sum" and tensor.dtype is torch.bool else name


def _one_for_each_rank(group: Group, lists: Sequence[Any]) -> list[Tensor]:
    tensors = lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists
    if len(tensors) != group.size:
        raise ValueError(f"expected {group.size} tensors, one for each rank; got {len(tensors)}")
    return list(tensors)


def _check_shares(group: Group, whole: Tensor, share: Tensor) -> None:
    if whole.numel() != group.size * share.numel():
        raise ValueError(
            f"a tensor of shape {list(whole.shape)} does not hold one share of shape "
            f"{list(share.shape)} for each of {group.size} ranks"
        )


def _check_fit(source: Tensor, output: Tensor, name: str) -> None:
    if (source.dtype, source.numel()) != (output.dtype, output.numel()):
        raise ValueError(f"{name} is {_describe(source)}, and its output {_describe(output)}")


def _split(group: Group, tensor: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """Cuts the first axis into a flat piece for each rank, equally if `rows` is empty."""
    length = len(tensor)
    counts = list(rows) if len(rows) else [length // group.size] * group.size
    if len(counts) != group.size or sum(counts) != length or min(counts) < 0:
        how = f"into {counts}" if len(rows) else "equally"
        raise ValueError(f"cannot split {length} rows {how} among {group.size} ranks")
    width = math.prod(tensor.shape[1:])
    return list(tensor.reshape(-1).split_with_sizes([count * width for count in counts]))


def _fill(output: Tensor, received: Tensor, rank: int) -> None:
    if (received.dtype, received.numel()) != (output.dtype, output.numel()):
        raise _mismatch(rank, _describe(received), output)
    with torch.inference_mode(output.is_inference()):  # this may be another thread than the caller
        plain(output).copy_(received.view(output.shape))


def _mismatch(rank: int, sent: str, output: Tensor) -> MismatchError:
    error = MismatchError(f"rank {rank} sent {sent}, and this rank expects {_describe(output)}")
    error.ranks = (rank,)
    return error


def _describe(tensor: Tensor) -> str:
    return f"a tensor of {tensor.dtype} {list(tensor.shape)}"
