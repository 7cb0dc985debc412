"""The benchmark's buffers, on the host or on a device."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

import pinwire
from pinwire.memory import open_domain

Buffer = NDArray[np.uint8] | pinwire.Tensor
_domain = cache(open_domain)


def allocate(nbytes: int, device: str) -> Buffer:
    buffer: Buffer = (
        np.ones(nbytes, np.uint8) if device == "cpu" else pinwire.empty(nbytes, "u1", device=device)
    )
    return buffer


def load(buffer: Buffer) -> NDArray[np.uint8]:
    return buffer if isinstance(buffer, np.ndarray) else buffer.numpy()


def store(buffer: Buffer, values: NDArray[np.uint8] | bytes) -> None:
    if isinstance(buffer, np.ndarray):
        buffer[:] = np.frombuffer(values, np.uint8)
    else:
        _domain(buffer.device).copy(buffer, values)
