"""Default collation that stacks tensors straight into memory which the trainer can map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

import pinwire

_MIN_SHARED = 256 * 1024  # bytes; copying less through the queue is quicker than mapping it


def install() -> None:
    """For a worker. A `collate_fn` that calls `default_collate` gains too."""
    if default_collate_fn_map.get(Tensor) is collate_tensor_fn:  # the user's own entry stays
        default_collate_fn_map[Tensor] = _stack


def _stack(batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if not _is_dense(first):
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    shape, nbytes = (len(batch), *first.shape), len(batch) * first.nbytes
    if nbytes < _MIN_SHARED:
        out = first.new_empty(shape)
    else:
        # The heap uses this memory again once the trainer has dropped the batch.
        memory = torch.from_numpy(pinwire.empty(nbytes, "uint8"))
        out = first.new_empty(0).set_(memory.untyped_storage()).resize_(shape)
    return torch.stack(list(batch), out=out)


def _is_dense(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )
