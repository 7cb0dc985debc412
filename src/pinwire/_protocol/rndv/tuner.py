"""Finds the fastest way for each size of payload by timing this connection's own messages.

Which way is fastest depends on the machine, on the size, on which cores the two processes have
at the moment and on whether the sender is awake. So the slower ways are tried again now and then.
"""

import cython
from cython import bint, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._protocol.rndv.tuner import (
    CANDIDATES,
    MIN_BITS,
    MIN_LARGE,
    MIN_NONTEMPORAL,
    MIN_SPLIT,
    SIZE_CLASSES,
    Timings,
    Tuner,
)
from cython.cimports.pinwire._protocol.wire import (
    GET,
    STREAM,
    STREAM_NONTEMPORAL,
    STREAM_NONTEMPORAL_TARGET,
)


def choose(tuner: pointer[Tuner], nbytes: uint64_t, may_get: bint, may_split: bint) -> cython.int:
    record = record_for(tuner, nbytes)
    if record.trial_left and suits(record.trial, nbytes, may_get, may_split):
        return record.trial
    record.trial_left = 0
    best: cython.int = -1
    method: cython.int
    for method in range(CANDIDATES):
        if suits(method, nbytes, may_get, may_split):  # noqa: SIM102
            if best < 0 or 0 < record.cost[method] < record.cost[best]:
                best = method
    for method in range(CANDIDATES):
        if not suits(method, nbytes, may_get, may_split) or (
            method == best and record.cost[method]
        ):
            continue
        record.due[method] -= 1
        if record.due[method] <= 0:
            record.trial, record.trial_left = method, trial_length(nbytes)
            return method
    return best


def measure(
    tuner: pointer[Tuner], nbytes: uint64_t, method: cython.int, ns: int64_t
) -> cython.void:
    record = record_for(tuner, nbytes)
    cost: cython.float = max(ns, 1)
    cost /= nbytes
    if not record.trial_left or method != record.trial:
        # One preemption must not unseat the best way, but a few slow transfers do.
        record.cost[method] += (min(cost, 2 * record.cost[method]) - record.cost[method]) / 4
        return
    # A trial counts its best transfer: the first one pays for cold caches and pages.
    first: bint = record.trial_left == trial_length(nbytes)
    if first:
        record.fresh = record.cost[method] == 0
    record.cost[method] = cost if first else min(cost, record.cost[method])
    record.trial_left -= 1
    if record.trial_left:
        return
    least = record.cost[method]
    other: cython.int
    for other in range(CANDIDATES):
        if 0 < record.cost[other] < least:
            least = record.cost[other]
    # The worse a way is, the rarer its trials, so that each way costs about 0.5% of the time.
    loss = trial_length(nbytes) * (record.cost[method] / least - 1)
    record.due[method] = cython.cast(cython.int, min(16 + 200 * loss, 1000.0))
    if record.fresh:  # that verdict may rest on pages that had never been touched
        record.due[method] = 8 + 8 * method


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def trial_length(nbytes: uint64_t) -> cython.int:
    return 2 if nbytes < MIN_LARGE else 1  # a large transfer warms up within itself


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_for(tuner: pointer[Tuner], nbytes: uint64_t) -> pointer[Timings]:
    index: cython.int = 0
    while index < SIZE_CLASSES - 1 and nbytes >> (MIN_BITS + index + 1):
        index += 1
    return tuner.records + index


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def suits(method: cython.int, nbytes: uint64_t, may_get: bint, may_split: bint) -> bint:
    """A trial of a large message is dear, so a way is left out where another does its job."""
    large: bint = nbytes >= MIN_LARGE
    if method == STREAM:
        return nbytes < MIN_NONTEMPORAL
    if method == STREAM_NONTEMPORAL:
        return True
    if method == STREAM_NONTEMPORAL_TARGET:
        # A smaller target could have stayed in cache for its reader, which no timing here shows.
        return large
    if method == GET:
        return may_get and not (large and may_split)  # a split with no helper is a get
    return may_split and nbytes >= MIN_SPLIT
