"""Shared arrays: handing them over, allocating them, and giving them back."""

from benchmarks.harness.checks import check, expect, fill, holdings
from benchmarks.harness.peers import ICEORYX2, PINWIRE, PLAIN
from benchmarks.harness.rows import (
    ALONE,
    GIB,
    KIB,
    MIB,
    Entry,
    Group,
    Row,
    at_most,
    each,
    size_text,
    slug,
    under,
    up_to,
)

CHURN_SIZES = KIB, 24 * KIB, 100 * KIB, MIB, 3 * MIB, 8 * KIB, 520 * KIB


def hand_over(link, count, size):
    """Takes a free buffer and sends it; the receiver drops it unread and does likewise.

    One more exchange, off the clock, checks up to 1 MiB at each end of the buffer.
    """

    def ends(array):
        expect(array.nbytes == size)
        return array[:MIB], array[-MIB:]

    link.hand_over(size, 10 + count // 10)
    figures = link.timed(lambda: link.hand_over(size, count), 2 * count)
    link.swap_shared(
        size,
        lambda array: [fill(end, count + link.rank) for end in ends(array)],
        lambda array: [check(end, count + 1 - link.rank) for end in ends(array)],
    )
    return figures


def pool_get(link, count):
    import pinwire

    get = pinwire.Pool(MIB, "uint8", 2).get

    def loop():
        for _ in range(count):
            get()

    check(fill(get(), 1), 1)
    return link.timed(loop, count)


def empty_again(link, count):
    from pinwire import empty

    def loop():
        for _ in range(count):
            empty(MIB, "uint8")

    check(fill(empty(MIB, "uint8"), 1), 1)
    return link.timed(loop, count)


def churn(link, count):
    """How far the most held in the second half of the rounds exceeds the most in the first."""
    import pinwire

    seen = []
    for number in range(count):
        size = CHURN_SIZES[number % len(CHURN_SIZES)]
        if link.first:
            array = pinwire.empty(size // 8, "int64")
            array[::512] = number  # touches every page
            link.conn.send(array, copy=number % 2 == 0)
            del array
            link.conn.recv()
        else:
            expect((link.conn.recv()[::512] == number).all())
            link.conn.send(None)
        if number % 50 == 49:
            seen.append(holdings())
    early, late = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    return {
        name: max(one[name] for one in late) - max(one[name] for one in early) for name in seen[0]
    }


def hand_over_row(size):
    return Row(
        f"handover-{slug(size)}",
        size_text(size),
        Entry(PINWIRE, hand_over, size=size),
        at_most(1.0),
        each([ICEORYX2], hand_over, size=size),
    )


def allocation_row(name, title, work):
    return Row(name, title, Entry(PLAIN, work), under(2e-6, "2 µs"), placement=ALONE)


def churn_row(figure, name, target):
    return Row(
        f"churn-{name}",
        name.capitalize(),
        Entry(PINWIRE, churn),
        target,
        figure=figure,
        count=10_000,
        rounds=1,
        new_processes=True,
    )


GROUPS = [
    Group(
        "handover",
        "Handing over a shared array without a copy: one-way time",
        [
            *map(hand_over_row, (KIB, MIB, 64 * MIB, GIB)),
            Row(
                "handover-flat",
                "1 GiB, against 1 KiB",
                Entry(PINWIRE, hand_over, size=GIB),
                at_most(1.25),
                {"at 1 KiB": Entry(PINWIRE, hand_over, size=KIB)},
            ),
        ],
    ),
    Group(
        "allocation",
        "Taking a shared array of 1 MiB and dropping it",
        [
            allocation_row("pool-get", "Pool.get", pool_get),
            allocation_row("empty", "empty, of a size just freed", empty_again),
        ],
    ),
    Group(
        "churn",
        "10,000 rounds of allocate, send, free: growth from the first half to the second",
        [
            # The interpreter's own allocator may take an arena or two.
            churn_row("bytes", "memory", up_to(2 * MIB, "2 MiB")),
            churn_row("mappings", "mappings", up_to(2, "2")),
            churn_row("descriptors", "descriptors", up_to(0, "0")),
        ],
    ),
]
