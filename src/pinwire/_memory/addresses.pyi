from typing import Any

import numpy as np

def describe(
    value: object, as_target: bool
) -> tuple[object, int, tuple[int, ...], tuple[int, ...], np.dtype[Any], bool, bool] | None: ...
