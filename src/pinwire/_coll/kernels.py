"""Runs the reduction loops of `clones.h` that suit this processor."""

import cython
from cython import p_char, pointer, size_t
from cython.cimports.pinwire._coll import clones

level = cython.declare(cython.int, clones.best_level())


def reduce(
    type: cython.int,
    op: cython.int,
    out: p_char,
    sources: pointer[p_char],
    count: cython.int,
    size: size_t,
    divisor: cython.int,
) -> cython.void:
    """Combines `count` sources of `size` bytes from first to last, and divides by `divisor`.

    There are at least two sources, or a divisor above 1. `out` may be exactly one of the sources.
    """
    clones.reduce(level, type, op, out, sources, count, size, divisor)


def limit_level(most: cython.int) -> None:
    """Lets a test run the loops of an older processor: 0 for any, and 1 for one with AVX2."""
    global level
    level = min(most, clones.best_level())
