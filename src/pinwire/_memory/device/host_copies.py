"""Moves PyTorch's tensors through the host, where their device gives out no memory.

Those of Neuron and XLA are such tensors. PyTorch makes each copy, which also orders it after the
work that is queued for the tensor.
"""

import sys
from typing import Any

from pinwire._util.interrupts import suppress


class HostCopies:
    """The tensors on the host that stand in for those of one message, target or collective."""

    def __init__(self) -> None:
        self._by_view: dict[object, Any] = {}
        self._targets: dict[int, tuple[Any, Any]] = {}

    def add(self, tensor: Any, number: int, as_target: bool) -> Any:
        """Returns the stand-in for an entry. Tensors that are the same view share one.

        The text of a ValueError is a noun phrase.
        """
        # A detached tensor has the same memory, and no hook that refers back to a Transfer.
        view, detached = _view_of(tensor), tensor.detach()
        if as_target:
            host = self._by_view.setdefault(view, _empty_like(detached))
            self._targets[number] = detached, host
            return host
        host = detached.cpu().resolve_conj().resolve_neg().contiguous()
        first = self._by_view.setdefault(view, host)
        # Such a device's strides can be nominal, so an equal key is only a hint of a tie.
        return first if first is host or _bytes_of(first).equal(_bytes_of(host)) else host

    def fill(self, sizes: list[int] | None) -> None:
        """Copies the stand-ins to their tensors. `sizes` may give the bytes that each received."""
        for number, (tensor, received) in self._targets.items():
            host, nbytes = received, received.nbytes if sizes is None else sizes[number]
            with sys.modules["torch"].inference_mode(tensor.is_inference()):
                if nbytes < host.nbytes:  # the rest of a partial receive's target stays as it is
                    host = _empty_like(tensor).copy_(tensor.cpu())
                    _bytes_of(host)[:nbytes] = _bytes_of(received)[:nbytes]
                tensor.copy_(host)


def _view_of(tensor: Any) -> object:
    """Returns a key that is equal for tied weights.

    A lazy device gives all views the offset 0, so a part of a storage is equal only to itself.
    """
    with suppress(RuntimeError):  # some devices' tensors have no storage
        storage = tensor.untyped_storage()
        if storage.nbytes() == tensor.nbytes:
            return storage._cdata, tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _empty_like(tensor: Any) -> Any:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(length > 1 and not stride for length, stride in steps):
        raise ValueError("a broadcast view, whose items share memory")
    return sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)
