"""PyTorch's tensors inside pickled values.

As through `multiprocessing.Pipe`, they keep their class, `requires_grad` and strides, and those
that share memory arrive sharing it. Unlike there, a small view is sent without the rest of a large
storage.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from pinwire._memory.array import frameworks

AddEntry = Callable[[object, bool], int]  # takes an array and `may_tie`; returns the entry number
Member = tuple[Any, list[Any]]  # a tensor, and its recipe

_ALIGNMENT = 16  # the item size of the widest dtype


def is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    return bool(is_strided and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_quantized)


def is_parameter(tensor: Any) -> bool:
    return type(tensor) is sys.modules["torch"].nn.Parameter


def add_all(members: list[Member], add_entry: AddEntry) -> None:
    """Adds the tensors to the message, and puts the entry and `make`'s arguments in each recipe."""
    by_storage: dict[object, list[Member]] = {}
    for tensor, recipe in members:
        recipe += is_parameter(tensor), tensor.requires_grad and tensor.is_leaf
        if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            recipe[1] = add_entry(tensor, True)
        else:
            key = tensor.device, tensor.untyped_storage().data_ptr()
            by_storage.setdefault(key, []).append((tensor, recipe))
    for group in by_storage.values():
        tensor, size = group[0][0], group[0][0].untyped_storage().nbytes()
        if len(group) == 1 and tensor.nbytes == size and tensor.is_contiguous():
            group[0][1][1] = add_entry(tensor, True)
        elif not _is_wasteful(size, group):
            _add_span(0, max(size, *(_extent(one)[1] for one, _ in group)), group, add_entry)
        else:
            for start, end, overlapping in _overlapping(group):
                _add_span(start, end, overlapping, add_entry)


def _extent(tensor: Any) -> tuple[int, int]:
    last = sum(
        (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize


def _is_wasteful(size: int, group: list[Member]) -> bool:
    return bool(size > 2 * sum(tensor.nbytes for tensor, _ in group) + 4096)


def _overlapping(group: list[Member]) -> Iterator[tuple[int, int, list[Member]]]:
    first = last = 0
    found: list[Member] = []
    for member in sorted(group, key=lambda member: _extent(member[0])):
        start, end = _extent(member[0])
        if found and start >= last:
            yield first, last, found
            found = []
        if not found:
            first = start - start % _ALIGNMENT
        found.append(member)
        last = max(last, end)
    yield first, last, found


def _add_span(start: int, end: int, group: list[Member], add_entry: AddEntry) -> None:
    torch, (tensor, recipe) = sys.modules["torch"], group[0]
    if len(group) == 1 and _is_wasteful(end - start, group) and 0 not in tensor.stride():
        recipe[1] = add_entry(tensor, True)  # a sparse view, such as a column, sends only its items
        recipe.append(tensor.stride())
        return
    storage = max((one.untyped_storage() for one, _ in group), key=lambda one: one.nbytes())
    if end > storage.nbytes():
        raise TypeError("a tensor's storage has been freed or shrunk")
    span = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
    entry = add_entry(span[start:end], True)
    for tensor, recipe in group:
        recipe[1] = entry
        dtype = str(tensor.dtype).removeprefix("torch.")
        recipe += tensor.stride(), tuple(tensor.shape), dtype, _extent(tensor)[0] - start


def make(
    entry: Any,
    parameter: bool,
    requires_grad: bool,
    strides: list[int] | None = None,
    shape: list[int] | None = None,
    dtype_name: str = "",
    offset: int = 0,
) -> object:
    """Rebuilds a tensor. With a `shape`, it is a view of the raw bytes in the entry."""
    if not (parameter or shape is not None or frameworks.is_instance(entry, "torch", "Tensor")):
        return entry  # PyTorch is missing, and the receive is about to report that
    torch = __import__("torch")
    if shape is not None:
        tensor = entry.new_empty(0, dtype=getattr(torch, dtype_name))
        first = (entry.storage_offset() + offset) // tensor.itemsize
        tensor.set_(entry.untyped_storage(), first, shape, strides)
    elif strides is not None and entry.is_cpu:  # the pages between the items stay untouched
        tensor = entry.new_empty_strided(entry.shape, strides).copy_(entry)
    else:
        tensor = entry.detach()
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def adopt(filled: Any, parameter: bool, requires_grad: bool, *layout: object) -> object:
    """Returns the target's array for a tensor that is both in the stream and outside it."""
    if parameter and frameworks.is_instance(filled, "torch", "Tensor") and not is_parameter(filled):
        return sys.modules["torch"].nn.Parameter(filled, requires_grad)
    return filled
