"""Tensors as the group takes them."""

import torch
from torch import Tensor

_NO_DISPATCH = Tensor.__torch_dispatch__


def plain(tensor: Tensor) -> Tensor:
    """Returns an alias of the tensor, with a version counter of its own.

    pinwire tells autograd of each tensor that it writes. gloo does not, and programs rely on that:
    DDP broadcasts buffers that an earlier forward pass has saved. `Tensor.numpy` would hide the
    write too, but FSDP could then no longer resize the storage.
    """
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor; got {type(tensor).__name__}")
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            return plain(tensor.trigger_wait())
        if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
            raise TypeError(
                f"cannot send a {type(tensor).__name__}, which wraps other tensors: pass those"
            )
        tensor = tensor.as_subclass(Tensor)
    return tensor.data


def only(tensors: Tensor | list[Tensor]) -> Tensor:
    """PyTorch's calls take a list, from the time when a process could drive several devices."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected one tensor for each rank; got a list of {len(tensors)}")
    return tensors[0]
