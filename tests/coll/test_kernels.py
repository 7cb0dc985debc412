"""The arithmetic itself: rounding, special values, and each instruction set."""

import ctypes
import os

import ml_dtypes
import numpy as np
import pytest
from support import jobs

from pinwire._coll import kernels


def same_values(first, second):
    """Equal bits, except that any NaN will do for another."""
    is_nan = np.isnan(first.astype("f8"))
    return np.array_equal(is_nan, np.isnan(second.astype("f8"))) and (
        first[~is_nan].tobytes() == second[~is_nan].tobytes()
    )


@pytest.mark.parametrize("level", [0, 1, 2])
def test_every_narrow_float_is_widened_and_rounded_once(cleanup, level):
    def check(group):
        kernels.limit_level(level)
        np.seterr(all="ignore")
        for dtype in map(np.dtype, ["f2", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]):
            every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
            inputs = [every, *(np.random.default_rng(seed).permutation(every) for seed in (1, 2))]
            a, b, c = (one.astype("f4") for one in inputs)
            for op, wanted in ("sum", a + b + c), ("prod", a * b * c), ("avg", (a + b + c) / 3):
                found = group.allreduce(inputs[group.rank].copy(), op)
                assert same_values(found, wanted.astype(dtype)), (dtype, op)

    jobs.run(cleanup, 3, check)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_nan_wins_a_comparison_from_any_rank(cleanup, level):
    def check(group):
        kernels.limit_level(level)
        for dtype in "f2", "f4", "f8":
            inputs = np.arange(3 * 101).reshape(3, 101).astype(dtype)
            for rank in range(3):
                inputs[rank, rank::7] = np.nan
            assert same_values(group.allreduce(inputs[group.rank].copy(), "min"), inputs.min(0))
            assert same_values(group.allreduce(inputs[group.rank].copy(), "max"), inputs.max(0))

    jobs.run(cleanup, 3, check)


def test_a_rank_that_rounds_in_another_way_gets_the_same_bits(cleanup):
    def check(group):
        array = np.full(64, [1.0, 1e-10][group.rank], "f4")
        upward = {"x86_64": 0x800, "aarch64": 0}[os.uname().machine]
        if group.rank:
            assert ctypes.CDLL("libm.so.6").fesetround(upward) == 0
        assert group.allreduce(array).tobytes() == np.ones(64, "f4").tobytes()

    jobs.run(cleanup, 2, check)


def test_a_mean_of_halves_between_hosts_does_not_overflow(cleanup):
    def check(group):
        assert (group.allreduce(np.full(5, 60_000, "f2"), "avg") == 60_000).all()

    jobs.run(cleanup, "3 sockets", check)
