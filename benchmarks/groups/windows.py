"""One-sided access to shuffled blocks. The first process owns the window."""

import time
from contextlib import nullcontext

import numpy as np

from benchmarks.harness.checks import Peak, check_rows, expect, fill
from benchmarks.harness.peers import MPIS, NIXL, PINWIRE
from benchmarks.harness.rows import (
    GIB,
    KIB,
    MIB,
    Entry,
    Group,
    Row,
    Target,
    at_most,
    each,
    size_text,
    slug,
    under,
    up_to,
)

CASES = [(size, shared) for size in (4 * KIB, 32 * KIB) for shared in (False, True)]
WARM_UPS = 4  # on a connection's first transfers of a kind


def blocks(size):
    """The shape of either array, the source's rows and the destination's."""
    count, random = min(100_000, GIB // size), np.random.default_rng(0)
    return (count, size), random.permutation(count), random.permutation(count)


def check_moved(array, sources, destinations):
    check_rows(array, destinations[np.argsort(sources)], 1)


def measure(link, count, kind, array, is_source, move):
    if is_source:
        fill(array, 1)
    link.barrier()
    warm = vars(link).setdefault("warm", set())
    for _ in range(1 if kind is None or kind in warm else WARM_UPS):
        move()
    warm.add(kind)
    if not is_source:
        array[:, 0] += 1  # so that the check shows that the timed transfers moved every block
    return link.timed(lambda: [move() for _ in range(count)], count)


def read(link, count, size, shared):
    shape, rows, local_rows = blocks(size)
    kind = ("read", size) if hasattr(link, "conn") and not shared else None
    with link.reader(shape, shared, rows, local_rows) as (array, move):
        figures = measure(link, count, kind, array, link.first, move)
        if not link.first:
            check_moved(array, rows, local_rows)
    return figures


def write(link, count, size, shared):
    shape, local_rows, rows = blocks(size)
    array = link.allocate(shape, shared and not link.first)
    with link.window(array) as remote:

        def move():
            if remote:
                remote.write(array, rows, local_rows)

        kind = None if shared else ("write", size)
        figures = measure(link, count, kind, array, not link.first, move)
    if link.first:
        check_moved(array, local_rows, rows)
    return figures


def read_by(link, count, path, scattered):
    shape, *shuffled = blocks(32 * KIB)
    array = link.allocate(shape, path == "mapped" and link.first)
    cma = {"cma-get": "get", "stream": "off"}.get(path)
    own = link.connect(cma=cma) if cma else nullcontext()
    with own as conn, link.window(array, conn) as remote:

        def move():
            if remote:
                expect(remote.read(array, *(shuffled if scattered else ())).path == path)

        figures = measure(link, count, None, array, link.first, move)
    if not link.first:
        check_moved(array, *(shuffled if scattered else [np.arange(shape[0])] * 2))
    return figures


def post(link, count, size, shared):
    shape, rows, local_rows = blocks(size)
    array, shares = link.allocate(shape, shared and link.first), []
    with link.window(array) as remote:

        def move():
            if remote:
                start = time.perf_counter()
                request = remote.iread(array, rows, local_rows)
                posted = time.perf_counter()
                request.wait()
                shares.append((posted - start) / (time.perf_counter() - start))

        measure(link, count, None if shared else ("read", size), array, link.first, move)
    if link.first:
        return None
    check_moved(array, rows, local_rows)
    return {"percent": round(100 * float(np.median(shares[-count:])), 2)}


def extra_memory(link, count, size, shared):
    shape, rows, local_rows = blocks(size)
    array = fill(link.allocate(shape, shared), 1 if link.first else 2)
    link.echo(np.zeros(32 * KIB, np.uint8), 32, link.first)  # touches the fixed-size rings
    with link.window(array) as remote:
        # The peer's mapped pages count as resident, so all are touched first, in unsplit parts.
        step = 16 * MIB // size
        for start in range(0, shape[0] if remote else 0, step):
            part = np.arange(start, min(start + step, shape[0]))
            remote.read(array, part, part)
            remote.write(array, part, part)
        link.barrier()
        peak = Peak()
        link.barrier()
        if remote:
            remote.read(array, rows, local_rows)
            remote.write(array, rows, local_rows)
        link.barrier()
        extra = peak.extra()
        extra += link.exchange(extra)
    if not link.first:
        check_moved(array, rows, local_rows)
    return {"bytes": extra / shape[0]}


def rows_of(name, work, target, rivals=lambda **case: {}, **settings):
    rows = []
    for size, shared in CASES:
        memory, case = "shared" if shared else "private", {"size": size, "shared": shared}
        rows.append(
            Row(
                f"{name}-{slug(size)}-{memory}",
                f"{size_text(size)}, {memory}",
                Entry(PINWIRE, work, **case),
                target,
                rivals(**case),
                **{"count": 2, "rounds": 3} | settings,
            )
        )
    return rows


def contiguous_row(path):
    return Row(
        f"scatter-{path}",
        path,
        Entry(PINWIRE, read_by, path=path, scattered=True),
        at_most(2.0),
        {"contiguous": Entry(PINWIRE, read_by, path=path, scattered=False)},
        count=2,
        rounds=3,
    )


WORK = "100,000 shuffled blocks of 4 KiB, or 1 GiB of 32 KiB"

GROUPS = [
    Group(
        "window-nixl",
        f"Reading {WORK}, beside NIXL",
        rows_of(
            "nixl",
            read,
            Target("ratio ≤ 1/3", lambda figure, ratio: ratio <= 1 / 3),
            lambda **case: each([NIXL], read, **case),
        ),
    ),
    Group(
        "window-mpi",
        f"Reading {WORK}, beside MPI",
        rows_of("get", read, at_most(0.9), lambda **case: each(MPIS, read, **case)),
    ),
    Group(
        "window-scatter",
        "Reading 1 GiB as shuffled blocks of 32 KiB, beside one contiguous read by the same path",
        [contiguous_row(path) for path in ("cma-get", "stream", "mapped")],
    ),
    Group(
        "window-write",
        f"Writing {WORK}, beside reading",
        rows_of(
            "write",
            write,
            Target("ratio ≤ 1/0.7", lambda figure, ratio: ratio <= 1 / 0.7),
            lambda **case: {"reading": Entry(PINWIRE, read, **case)},
        ),
    ),
    Group(
        "window-post",
        "The time until iread returns, in percent of the whole transfer",
        rows_of("post", post, under(5, "5"), figure="percent", count=3),
    ),
    Group(
        "window-memory",
        "Extra memory for each block, in both processes together",
        rows_of(
            "blocks",
            extra_memory,
            up_to(64, "64 B"),
            figure="bytes",
            rounds=1,
            new_processes=True,
        ),
    ),
]
