"""Times the collectives of a group of forked ranks, and checks their results."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from statistics import median
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.table import Table

import pinwire
from pinwire.cli import text
from pinwire.cli.bench import measure, plot
from pinwire.cli.children import Child, ChildError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NAMES = ("allreduce", "broadcast_into", "allgather_into", "reduce_scatter", "alltoall_into")
_ROUNDS = 5
Array = np.ndarray[Any, Any]


@dataclass
class Results:
    ranks: int
    hosts: int
    cores: int
    barrier: float  # seconds for one call, as are the times
    times: dict[int, dict[str, float]]  # by the size of a rank's larger array, and by name


def run(ranks: int, sizes: list[int], seconds: float) -> Results:
    measure.check_memory(max(sizes), 5 * ranks)
    address, make_group = f"shm://bench-{os.urandom(8).hex()}", pinwire.group

    def take_part(rank: int) -> Results:
        with make_group(address, rank, ranks, timeout=60) as group:
            return _measure(group, sizes, seconds)

    with ExitStack() as stack:
        children = [stack.enter_context(Child(take_part, rank)) for rank in range(1, ranks)]
        try:
            return take_part(0)
        except pinwire.PinwireError as error:
            for rank in set(error.ranks) - {0}:
                try:
                    children[rank - 1].result(timeout=5)
                except ChildError as cause:
                    raise measure.BenchError(f"the run did not finish: {cause}") from None
            raise


def _measure(group: "pinwire.Group", sizes: list[int], seconds: float) -> Results:
    turn = seconds / (_ROUNDS * (len(sizes) * len(NAMES) + 1))
    times: dict[int, dict[str, float]] = {}
    barrier = _time(group, group.barrier, turn)
    for size in sizes:
        share = max(size // (4 * group.size), 1)
        for name in NAMES:
            call, out, wanted = _prepare(group, name, share)
            times.setdefault(4 * share * group.size, {})[name] = _time(group, call, turn)
            if not np.array_equal(out, wanted):
                raise measure.BenchError(f"{name} of {text.size(size)} gave wrong values")
    return Results(group.size, group.stats()["hosts"], len(os.sched_getaffinity(0)), barrier, times)


def _prepare(
    group: "pinwire.Group", name: str, share: int
) -> tuple[Callable[[], object], Array, Array]:
    """Returns the call, the array that it fills, and what that must then hold."""
    rank, size = group.rank, group.size
    pattern = (np.arange(size * share, dtype="i4") % 251).astype("f4").reshape(size, share)
    own, out, ranks = pattern + rank, np.zeros_like(pattern), np.arange(size)[:, None]
    total = size * pattern + ranks.sum()
    if name == "allreduce":
        return partial(group.allreduce, own, out=out), out, total
    if name == "broadcast_into":
        return partial(group.broadcast_into, own), own, pattern
    if name == "allgather_into":
        return partial(group.allgather_into, own[0], out), out, pattern[0] + ranks
    if name == "reduce_scatter":
        return partial(group.reduce_scatter, own, out[0]), out[0], total[rank]
    return partial(group.alltoall_into, own, out), out, pattern[rank] + ranks


def _time(group: "pinwire.Group", call: Callable[[], object], turn: float) -> float:
    """The median of the slowest rank's times. The rounds before it find the count, and warm up."""
    count, found = 1, list[float]()
    while len(found) < _ROUNDS:
        group.barrier()
        start = monotonic()
        for _ in range(count):
            call()
        elapsed = float(group.allreduce(np.array(monotonic() - start), "max"))
        if found or elapsed >= turn / 3:
            found.append(elapsed / count)
        else:
            count = int(count * min(turn / 1.5 / elapsed, 20))
    return median(found)


def print_table(results: Results) -> None:
    console, table = text.console(), Table(box=box.SIMPLE_HEAD)
    for heading in ("size", *NAMES):
        table.add_column(heading.removesuffix("_into"), justify="right", overflow="fold")
    for size, times in results.times.items():
        table.add_row(text.size(size), *(text.figure(times[name] * 1e6) for name in NAMES))
    title = (
        f"Collectives of {results.ranks} ranks on {results.cores} cores: microseconds for a call"
    )
    console.print(title, style="bold")
    console.print(table)
    console.print(f"A barrier takes {text.figure(results.barrier * 1e6)}.")
    console.print(f"Medians of {_ROUNDS} rounds, with float32. The values came back right.")


def print_json(results: Results) -> None:
    document = {
        "version": version("pinwire"),
        "ranks": results.ranks,
        "hosts": results.hosts,
        "rounds": _ROUNDS,
        "barrier_us": results.barrier * 1e6,
        "sizes": [
            {"bytes": size, **{f"{name}_us": times[name] * 1e6 for name in NAMES}}
            for size, times in results.times.items()
        ],
    }
    print(json.dumps(document, indent=2), flush=True)


def draw(results: Results) -> "Figure":
    figure, latency, bandwidth = plot.new_figure()
    sizes = list(results.times)
    for name, marker in zip(NAMES, "os^vD", strict=True):
        times = np.array([results.times[size][name] for size in sizes])
        latency.plot(sizes, times * 1e6, marker=marker, label=name)
        bandwidth.plot(sizes, sizes / times / 1e9, marker=marker)
    latency.set_title(f"Time of a call among {results.ranks} ranks (lower is better)")
    plot.label_axes(latency, bandwidth, sizes, "Size of a rank's larger array")
    return figure
