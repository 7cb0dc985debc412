"""Arrays whose every byte can be checked, at a size for each way that a message travels."""

import numpy as np
import pytest

TINY, MEDIUM, LARGE = 24, 40_000, 700_000  # LARGE waits for a receive, and is more than a ring

every_size = pytest.mark.parametrize("size", [TINY, MEDIUM, LARGE])


def noise(size, seed=0):
    words = np.random.PCG64(seed).random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size]


def same(got, expected):
    """Equal in type, dtype, shape and bytes."""
    described = [(type(array), array.dtype, array.shape) for array in (got, expected)]
    return described[0] == described[1] and got.tobytes() == expected.tobytes()
