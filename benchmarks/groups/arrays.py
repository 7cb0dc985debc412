"""One array at a time."""

import numpy as np

from benchmarks.harness.checks import Peak, check, expect, fill, filled
from benchmarks.harness.peers import MACHINE, MPIS, OPEN_MPI, PINWIRE, PIPE, PYZMQ, UCXX
from benchmarks.harness.rows import (
    FASTER,
    FOUR_PAIRS,
    GIB,
    KIB,
    MIB,
    ONE_CORE,
    Entry,
    Group,
    Row,
    Target,
    at_most,
    each,
    size_text,
    slug,
    under,
)
from benchmarks.links.machine import cache_line, memcpy

MANY_ROUNDS = 21  # for rows that depend on how near the two cores are at the moment


def echo(link, count, size, **idiom):
    """Each side returns what it has just received.

    The second process leads the warm-up, so that each must end up with bytes that it never wrote.
    """
    array = filled(size, 1 + link.rank)
    peak = Peak()
    link.barrier()
    link.echo(array, 1 + count // 10, not link.first, **idiom)
    link.barrier()
    if link.first:
        check(array, 2)
        fill(array, 3)
    figures = link.timed(lambda: link.echo(array, count, link.first, **idiom), 2 * count)
    check(array, 3)
    return figures | {"bytes": peak.extra()}


def echo_allocating(link, count, size):
    arrays = [filled(size, 1 + link.rank)]
    link.barrier()
    link.echo_object(arrays[0], 2 + count // 10, link.first)
    figures = link.timed(
        lambda: arrays.append(link.echo_object(arrays[0], count, link.first)), 2 * count
    )
    check(arrays[1], 1)
    return figures


def write_and_read(link, count, size):
    """An echo can leave each half of an array in one core's cache. This cannot."""
    source, target = filled(size, 1 + link.rank), filled(size, 0)
    written, read = source.view(np.uint64), target.view(np.uint64)
    sums = []

    def trips(count):
        for number in range(count):
            for sending in (link.first, not link.first):
                if sending:
                    written.fill(number)
                    link.send(source)
                else:
                    link.recv_into(target)
                    sums.append(read.sum())

    link.barrier()
    trips(2 + count // 10)
    sums.clear()
    figures = link.timed(lambda: trips(count), 2 * count)
    expect(sums == [number * len(read) for number in range(count)])
    return figures


def echo_row(size, limit, shown=(UCXX, PYZMQ, PIPE), **settings):
    others = each(shown, echo, size=size)
    if size <= KIB:
        others["Open MPI, plain calls"] = Entry(OPEN_MPI, echo, size=size, plain=True)
    else:
        others["memcpy"] = Entry(MACHINE, memcpy, size=size)
    if size < GIB:
        others["cache line"] = Entry(MACHINE, cache_line)
    return Row(
        f"echo-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, echo, size=size),
        at_most(limit),
        each(MPIS, echo, size=size),
        others,
        **settings,
    )


def peak_row(size):
    return Row(
        f"peak-{slug(size)}",
        f"Extra memory for {size_text(size)}, at its peak",
        Entry(PINWIRE, echo, size=size),
        under(size // 4, size_text(size // 4)),
        figure="bytes",
        count=10 if size < GIB else 3,  # enough for pinwire to try more than one way
        rounds=1,
        new_processes=True,
    )


def touched_row(size):
    return Row(
        f"touched-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, write_and_read, size=size),
        at_most(0.9),
        each(MPIS, write_and_read, size=size),
        each((UCXX, PYZMQ), write_and_read, size=size),
        rounds=MANY_ROUNDS,
    )


def recv_row(size):
    return Row(
        f"recv-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, echo_allocating, size=size),
        Target(
            "ratio ≤ 1.2, or 0.5 µs more",
            lambda seconds, ratio: ratio <= 1.2 or seconds - seconds / ratio <= 0.5e-6,
        ),
        {"recv_into": Entry(PINWIRE, echo, size=size)},
    )


def crowded_row(name, title, placement, size):
    return Row(
        f"{name}-{slug(size)}",
        f"{title}, {size_text(size)}",
        Entry(PINWIRE, echo, size=size),
        FASTER,
        each([PIPE], echo, size=size),
        placement=placement,
        turns=3,  # many of the scheduler's time slices
    )


LIMITS = {8: 0.4, KIB: 0.4, 64 * KIB: 0.7, MIB: 0.7, 16 * MIB: 0.7, 64 * MIB: 0.8}
CROWDS = ("four-pairs", "Four pairs on 2 cores", FOUR_PAIRS), ("one-core", "One core", ONE_CORE)

GROUPS = [
    Group(
        "pingpong",
        "An echoed array, by send and recv_into: one-way time",
        [echo_row(size, limit, rounds=MANY_ROUNDS) for size, limit in LIMITS.items()],
    ),
    Group(
        "huge",
        "The largest arrays: one-way time, and no second copy",
        [
            echo_row(GIB, 0.8, (UCXX, PYZMQ), count=1, rounds=5),
            peak_row(64 * MIB),
            peak_row(GIB),
        ],
    ),
    Group(
        "touched",
        "The sender writes the array and the receiver reads it: time for all three steps",
        [touched_row(MIB), touched_row(16 * MIB)],
    ),
    Group(
        "recv",
        "An array echoed by recv, which allocates its result: one-way time",
        [recv_row(size) for size in LIMITS],
    ),
    Group(
        "crowded",
        "More processes than cores: one-way time of the slowest pair",
        [crowded_row(*crowd, size) for crowd in CROWDS for size in (KIB, MIB)],
    ),
]
