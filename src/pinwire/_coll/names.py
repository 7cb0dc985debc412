"""The names of the numbers in `clones.h`: operations and types."""

from typing import Any

import numpy as np

from pinwire._memory.array import dtypes

OPS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

# Other spellings that people use.
OP_NUMBERS = {name: number for number, name in enumerate(OPS)} | {"mean": 1, "product": 2}
_BF16, _LONG_DOUBLE, _LONG_COMPLEX = 15, 16, 17


def op_number(op: object) -> int:
    if not isinstance(op, str):
        raise TypeError(f"op must be a str, one of {', '.join(OPS)}; got {type(op).__name__}")
    number = OP_NUMBERS.get(op.strip().lower())
    if number is None:
        raise ValueError(f"op must be one of {', '.join(OPS)}; got {op!r:.100}")
    return number


def element_type(dtype: np.dtype[Any]) -> tuple[int, np.dtype[Any] | None]:
    """For a dtype without a wire code: its kernel or 0, and the dtype to convert it to, if any."""
    if dtype.name == "bfloat16" and dtype.isnative:
        return _BF16, None
    if dtypes.is_extended(dtype):
        letter = "i1" if "int" in dtype.name else "c8" if "complex" in dtype.name else "f4"
        wide = np.dtype(letter)
    elif dtype.kind in "biufc":
        wide = np.dtype(dtype.char)
    else:
        return 0, None
    number = {"g": _LONG_DOUBLE, "G": _LONG_COMPLEX}.get(wide.char) or dtypes.CODED.index(wide) + 1
    return number, None if wide == dtype else wide
