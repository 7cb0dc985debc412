"""One array at a time."""

import numpy as np

from benchmarks.harness.checks import Peak, check, expect, fill, filled
from benchmarks.harness.peers import MACHINE, MPIS, PINWIRE, PINWIRE_TORCH, PIPE, PYZMQ, UCXX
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
    up_to,
)
from benchmarks.links.machine import cache_line, memcpy

MANY_ROUNDS = 21  # for rows that depend on how near the two cores are at the moment


def echo(link, count, size, shared=False, **idiom):
    """Each side returns what it has just received.

    The second process leads the warm-up, so that each must end up with bytes that it never wrote.
    """
    array = (
        fill(link.allocate(size, True), 1 + link.rank) if shared else filled(size, 1 + link.rank)
    )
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


def first_echoes(link, count, size, **idiom):
    """The first round trips of a connection, on an array whose pages are in use already."""
    array = filled(size, 1 + link.rank)
    figures = link.timed(lambda: link.echo(array, count, link.first, **idiom), 2 * count)
    check(array, 1)
    return figures


def warm_echoes(link, count, size, **idiom):
    """As `first_echoes`, after many others."""
    link.echo(filled(size, 0), 20 * count, link.first, **idiom)
    return first_echoes(link, count, size, **idiom)


def echo_tensor(link, count):
    import torch

    array = filled(8, 1 + link.rank)
    tensor = torch.from_numpy(array).view(torch.float32)
    link.barrier()
    link.echo(tensor, 1 + count // 10, link.first)
    if link.first:
        fill(array, 3)
    figures = link.timed(lambda: link.echo(tensor, count, link.first), 2 * count)
    check(array, 3)
    return figures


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
    if size > KIB:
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


def plain_row(size, limit):
    return Row(
        f"plain-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, echo, size=size),
        at_most(limit),
        each(MPIS, echo, size=size, plain=True),
        rounds=MANY_ROUNDS,
    )


def shared_rows(size, limit):
    ours = Entry(PINWIRE, echo, size=size, shared=True)
    rivals = each(MPIS, echo, size=size, plain=True)
    private = {"private arrays": Entry(PINWIRE, echo, size=size)}
    name, title = f"shared-{slug(size)}", size_text(size)
    return [
        Row(name, title, ours, at_most(limit), rivals, rounds=MANY_ROUNDS),
        Row(f"{name}-private", title, ours, at_most(1), private, rounds=MANY_ROUNDS),
    ]


def first_row(size, limit):
    return Row(
        f"first-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, first_echoes, size=size),
        at_most(limit),
        each(MPIS, warm_echoes, size=size, plain=True),
        count=16,
        rounds=7,
        new_processes=True,
    )


def persistent_row(size):
    return Row(
        f"persistent-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, echo, size=size, persistent=True),
        at_most(0.5),
        each(MPIS, echo, size=size),
        rounds=MANY_ROUNDS,
    )


def peak_row(size):
    return Row(
        f"peak-{slug(size)}",
        f"Extra memory for {size_text(size)}, at its peak",
        Entry(PINWIRE, echo, size=size),
        up_to(2 * MIB, "2 MiB"),
        figure="bytes",
        count=25 if size < GIB else 3,  # at the smaller size, enough for a trial of every method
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
PLAIN_LIMITS = {
    8: 0.3,
    64 * KIB: 0.9,
    256 * KIB: 0.9,
    MIB: 0.9,
    4 * MIB: 0.8,
    16 * MIB: 0.9,
    64 * MIB: 0.8,
}
SHARED_LIMITS = {256 * KIB: 0.9, MIB: 0.7, 16 * MIB: 0.7}
CROWDS = ("four-pairs", "Four pairs on 2 cores", FOUR_PAIRS), ("one-core", "One core", ONE_CORE)

GROUPS = [
    Group(
        "pingpong",
        "An echoed array, by send and recv_into: one-way time",
        [echo_row(size, limit, rounds=MANY_ROUNDS) for size, limit in LIMITS.items()],
    ),
    Group(
        "plain",
        "The same, beside MPI's plain Send and Recv",
        [plain_row(size, limit) for size, limit in PLAIN_LIMITS.items()],
    ),
    Group(
        "shared-echo",
        "The same, with arrays of pinwire.empty on both ends",
        [row for size, limit in SHARED_LIMITS.items() for row in shared_rows(size, limit)],
    ),
    Group(
        "first",
        "The first 16 round trips of new processes, beside MPI once it is warm: one-way time",
        [first_row(MIB, 1.3), first_row(16 * MIB, 1.1)],
    ),
    Group(
        "persistent",
        "An array echoed by Transfer.run, beside MPI's persistent requests: one-way time",
        [persistent_row(8), persistent_row(KIB)],
    ),
    Group(
        "tensor",
        "An echoed PyTorch tensor: one-way time",
        [
            Row(
                "tensor-8B",
                "8 B",
                Entry(PINWIRE_TORCH, echo_tensor),
                Target("0.5 µs more", lambda seconds, ratio: seconds - seconds / ratio <= 0.5e-6),
                {"a NumPy array": Entry(PINWIRE_TORCH, echo, size=8)},
            )
        ],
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
