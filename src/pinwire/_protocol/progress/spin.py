"""Adapts how long to spin before sleeping to how often spinning has recently succeeded.

These are only statistics, so threads share them without a lock.
"""

import cython
from cython import bint, cast, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.pinwire._linux.syscalls import now, sched_yield
from cython.cimports.pinwire._protocol.channel import Spin
from cython.cimports.pinwire._protocol.progress.spin import MAX_MISSES, MIN_MISSES, MIN_SPIN


def set_limit(spin: pointer[Spin], limit: int64_t) -> cython.void:
    spin.limit = spin.budget = limit
    spin.misses, spin.max_misses = 0, MIN_MISSES


def budget(spin: pointer[Spin]) -> int64_t:
    # Spin in full now and then, or two sides that sleep early would never find that it pays again.
    return spin.limit if spin.misses >= spin.max_misses else spin.budget


def paid(spin: pointer[Spin]) -> cython.void:
    spin.budget = min(2 * budget(spin), spin.limit)
    spin.misses = 0
    spin.max_misses = max(spin.max_misses - 1, cast(cython.int, MIN_MISSES))


def wasted(spin: pointer[Spin]) -> cython.void:
    if spin.misses >= spin.max_misses:
        spin.misses = 0
        spin.max_misses = min(2 * spin.max_misses, cast(cython.int, MAX_MISSES))
    spin.misses += 1
    spin.budget = min(max(spin.budget // 2, cast(int64_t, MIN_SPIN)), spin.limit)


def give_way() -> bint:
    """Yields the core. Returns True if another thread ran, which means that spinning delays it."""
    before = now()
    sched_yield()
    return now() - before > 2 * MIN_SPIN
