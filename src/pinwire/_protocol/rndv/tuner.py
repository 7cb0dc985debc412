"""Finds the fastest way for each size of payload by timing this connection's own messages.

Which way is fastest depends on the machine, on the size, on which cores the two processes have
at the moment and on whether the sender is awake. So the slower ways are tried again now and then.
"""

import cython
from cython import bint, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._protocol.rndv.tuner import (
    CANDIDATES,
    LEAST_LARGE,
    LEAST_PAST_CACHE,
    LEAST_SPLIT,
    SIZE_CLASSES,
    SMALLEST_BITS,
    Record,
    Ways,
)
from cython.cimports.pinwire._protocol.wire import (
    GET,
    STREAM,
    STREAM_PAST_CACHE,
    STREAM_TO_MEMORY,
)


def choose(ways: pointer[Ways], nbytes: uint64_t, may_get: bint, may_split: bint) -> cython.int:
    record = record_for(ways, nbytes)
    if record.trial_left and suits(record.trial, nbytes, may_get, may_split):
        return record.trial
    record.trial_left = 0
    best: cython.int = -1
    way: cython.int
    for way in range(CANDIDATES):
        if suits(way, nbytes, may_get, may_split):  # noqa: SIM102
            if best < 0 or 0 < record.cost[way] < record.cost[best]:
                best = way
    for way in range(CANDIDATES):
        if not suits(way, nbytes, may_get, may_split) or (way == best and record.cost[way]):
            continue
        record.due[way] -= 1
        if record.due[way] <= 0:
            record.trial, record.trial_left = way, trial_length(nbytes)
            return way
    return best


def measure(ways: pointer[Ways], nbytes: uint64_t, way: cython.int, ns: int64_t) -> cython.void:
    record = record_for(ways, nbytes)
    cost: cython.float = max(ns, 1)
    cost /= nbytes
    if not record.trial_left or way != record.trial:
        # One preemption must not unseat the best way, but a few slow transfers do.
        record.cost[way] += (min(cost, 2 * record.cost[way]) - record.cost[way]) / 4
        return
    # A trial counts its best transfer: the first one pays for cold caches and pages.
    first: bint = record.trial_left == trial_length(nbytes)
    if first:
        record.fresh = record.cost[way] == 0
    record.cost[way] = cost if first else min(cost, record.cost[way])
    record.trial_left -= 1
    if record.trial_left:
        return
    least = record.cost[way]
    other: cython.int
    for other in range(CANDIDATES):
        if 0 < record.cost[other] < least:
            least = record.cost[other]
    # The worse a way is, the rarer its trials, so that each way costs about 0.5% of the time.
    loss = trial_length(nbytes) * (record.cost[way] / least - 1)
    record.due[way] = cython.cast(cython.int, min(16 + 200 * loss, 1000.0))
    if record.fresh:  # that verdict may rest on pages that had never been touched
        record.due[way] = 8 + 8 * way


def trial_length(nbytes: uint64_t) -> cython.int:
    return 2 if nbytes < LEAST_LARGE else 1  # a large transfer warms up within itself


def record_for(ways: pointer[Ways], nbytes: uint64_t) -> pointer[Record]:
    index: cython.int = 0
    while index < SIZE_CLASSES - 1 and nbytes >> (SMALLEST_BITS + index + 1):
        index += 1
    return ways.records + index


def suits(way: cython.int, nbytes: uint64_t, may_get: bint, may_split: bint) -> bint:
    """A trial of a large message is dear, so a way is left out where another does its job."""
    large: bint = nbytes >= LEAST_LARGE
    if way == STREAM:
        return nbytes < LEAST_PAST_CACHE
    if way == STREAM_PAST_CACHE:
        return True
    if way == STREAM_TO_MEMORY:
        # A smaller target could have stayed in cache for its reader, which no timing here shows.
        return large
    if way == GET:
        return may_get and not (large and may_split)  # a split with no helper is a get
    return may_split and nbytes >= LEAST_SPLIT
