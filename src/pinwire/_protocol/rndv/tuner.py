"""Finds the fastest method for each size of payload by timing this connection's own messages.

The fastest method depends on the machine, on the size, on which cores the two processes have at the
moment and on whether the sender is awake. So the slower methods are tried again now and then.
"""

import cython
from cython import bint, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.rndv.tuner import (
    MIN_BITS,
    MIN_LARGE,
    SIZE_CLASSES,
    Timings,
    Tuner,
)


def choose(tuner: pointer[Tuner], nbytes: uint64_t, candidates: cython.int) -> cython.int:
    """`candidates` has a bit for each method that may be used."""
    record = record_for(tuner, nbytes)
    if record.trial_left and candidates >> record.trial & 1:
        return record.trial
    record.trial_left = 0
    best: cython.int = -1
    method: cython.int
    for method in range(wire.METHODS):
        if candidates >> method & 1:  # noqa: SIM102
            if best < 0 or 0 < record.cost[method] < record.cost[best]:
                best = method
    for method in range(wire.METHODS):
        if not candidates >> method & 1 or (method == best and record.cost[method]):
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
        # The sample is capped, so one preemption cannot displace the best method but a few can.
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
    for other in range(wire.METHODS):
        if 0 < record.cost[other] < least:
            least = record.cost[other]
    # Slower methods are tried more rarely, so that each one's trials cost about 0.5% of the time.
    loss = trial_length(nbytes) * (record.cost[method] / least - 1)
    record.due[method] = cython.cast(cython.int, min(16 + 200 * loss, 1000.0))
    if record.fresh:  # a first trial may have paid for page faults, so repeat it soon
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
