"""Finds the fastest method for each class of messages by timing real ones.

The fastest method depends on the machine, on the size and layout, on which cores the two processes
have at the moment and on whether the sender is awake. So a class starts with a guess, and tries the
other methods now and then. Each connection keeps its own timings, and starts from the process's
latest.
"""

import cython
from cython import NULL, address, bint, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.pinwire._linux.atomics import store, swap
from cython.cimports.pinwire._linux.syscalls import pthread_atfork
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.rndv.tuner import (
    CLASSES,
    MIN_BITS,
    MIN_LARGE,
    RECORDS,
    SCATTERINGS,
    SIZE_CLASSES,
    Timings,
    Tuner,
)

# A trial can take several times as long as the guess, so the first waits for this many messages.
# Then even a short run loses only a small part of its time.
FIRST_TRIAL = cython.declare(cython.int, 20)
# The same for a likely method, whose trial costs little.
EARLY_TRIAL = cython.declare(cython.int, 4)
MIN_CONTIGUOUS_RUN = cython.declare(uint64_t, 256 << 10)
FEW_RUNS = cython.declare(uint64_t, 8)

latest = cython.declare(Timings[CLASSES])
# Guards `latest`. Nobody waits for it: a thread that finds it set goes without.
is_in_use = cython.declare(uint32_t, 0)


def key_for(origin: cython.int, nbytes: uint64_t, runs: uint64_t) -> cython.int:
    """Returns the key of a message's class. `runs` is for its more scattered side."""
    size_class: cython.int = 0
    while size_class < SIZE_CLASSES - 1 and nbytes >> (MIN_BITS + size_class + 1):
        size_class += 1
    scattering: cython.int = 0
    if runs > FEW_RUNS + nbytes // MIN_CONTIGUOUS_RUN:
        scattering = 2 if runs > nbytes // wire.MIN_RUN else 1
    return 1 + (origin * SCATTERINGS + scattering) * SIZE_CLASSES + size_class


def timings_of(tuner: pointer[Tuner], key: cython.int) -> pointer[Timings]:
    record: pointer[Timings] = tuner.records + key % RECORDS
    if record.key == key:
        return record
    record.key = 0
    if not swap(address(is_in_use), 1):
        record[0] = latest[key - 1]
        store(address(is_in_use), 0)
    if not record.key:
        record.key, record.trial_left, record.share = key, 0, 0
        for method in range(cython.cast(cython.int, wire.METHODS)):
            record.cost[method], record.due[method] = 0, FIRST_TRIAL
    return record


def choose(
    tuner: pointer[Tuner],
    key: cython.int,
    candidates: cython.int,
    guess: cython.int,
    likely: cython.int,
) -> cython.int:
    """`candidates` has a bit for each method that may be used, and `guess` is one of them.

    `likely` has a bit for those that are the fastest on some machines, and seldom far behind.
    """
    record = timings_of(tuner, key)
    if record.trial_left and candidates >> record.trial & 1:
        return record.trial
    record.trial_left = 0
    best = guess
    method: cython.int
    for method in range(wire.METHODS):
        if candidates >> method & 1 and 0 < record.cost[method] < record.cost[best]:
            best = method
    for method in range(wire.METHODS):
        if candidates >> method & 1 and method != best:
            is_early: bint = likely >> method & 1 and not record.cost[method]
            record.due[method] -= FIRST_TRIAL // EARLY_TRIAL if is_early else 1
            if record.due[method] <= 0:
                record.trial, record.trial_left = method, trial_length(key)
                return method
    return best


def measure(
    tuner: pointer[Tuner], key: cython.int, method: cython.int, nbytes: uint64_t, ns: int64_t
) -> cython.void:
    record = timings_of(tuner, key)
    cost: cython.float = max(ns, 1)
    cost /= nbytes
    if record.trial_left and method == record.trial:
        count_trial(record, cost)
    elif record.cost[method]:
        # The sample is capped, so one preemption cannot displace the best method but a few can.
        record.cost[method] += (min(cost, 2 * record.cost[method]) - record.cost[method]) / 4
    else:
        record.cost[method] = cost
    if not swap(address(is_in_use), 1):
        latest[key - 1] = record[0]
        store(address(is_in_use), 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_trial(record: pointer[Timings], cost: cython.float) -> cython.void:
    """A trial counts its best transfer, since the first one pays for cold caches and pages."""
    method, length = record.trial, trial_length(record.key)
    is_first: bint = record.trial_left == length
    record.cost[method] = cost if is_first else min(cost, record.cost[method])
    record.trial_left -= 1
    if record.trial_left:
        return
    least = record.cost[method]
    other: cython.int
    for other in range(wire.METHODS):
        if 0 < record.cost[other] < least:
            least = record.cost[other]
    # Slower methods are tried more rarely, so that each one's trials cost about 0.5% of the time.
    loss = length * (record.cost[method] / least - 1)
    record.due[method] = cython.cast(cython.int, min(FIRST_TRIAL + 200 * loss, 1000.0))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def trial_length(key: cython.int) -> cython.int:
    least_bytes: uint64_t = 1 << (MIN_BITS + (key - 1) % SIZE_CLASSES)
    return 2 if least_bytes < MIN_LARGE else 1  # a large transfer warms up within itself


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def in_child() -> cython.void:
    """Forgets the parent's timings, which another thread may have been writing."""
    global is_in_use
    is_in_use = 0
    for index in range(cython.cast(cython.int, CLASSES)):
        if latest[index].key:  # most pages are only read, and so stay shared with the parent
            latest[index].key = 0


pthread_atfork(NULL, NULL, in_child)
