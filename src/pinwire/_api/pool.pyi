from collections.abc import Iterable
from typing import Any, SupportsIndex, final

import numpy as np

from pinwire._memory.device.tensor import Tensor
from pinwire._util.deadline import Timeout

MAX_IN_POOL: int

def empty(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = "float32", *, device: Any = "cpu"
) -> Any: ...
def empty_cache(timeout: Timeout = 30.0) -> None: ...
def from_handle(
    handle: Any,
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: Any,
    *,
    device: Any = "neuron:0",
) -> Tensor: ...

@final
class Pool:
    def __new__(
        cls, shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any, count: int
    ) -> Pool: ...
    def get(self, timeout: Timeout = None) -> np.ndarray[Any, Any]: ...
