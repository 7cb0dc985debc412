from typing import Any

import numpy as np

def array_at(
    owner: object,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
) -> np.ndarray[Any, Any]: ...
