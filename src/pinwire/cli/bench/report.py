"""The benchmark's progress bar, table and JSON."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

from rich import box
from rich.progress import BarColumn, Progress, TaskProgressColumn
from rich.table import Table

from pinwire.cli import text
from pinwire.cli.bench.results import PINWIRE, PIPE, Results


@contextmanager
def progress_bar() -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done.

    The bar is redrawn only when that function is called, and so never during a timing.
    """
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    with Progress(
        "Timing pinwire and multiprocessing.Pipe",
        BarColumn(),
        TaskProgressColumn(),
        console=text.console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("", total=1)
        yield lambda done: progress.update(task, completed=done, refresh=True)


def print_table(results: Results) -> None:
    console = text.console()
    micro = "us" if console.options.ascii_only else "µs"
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading, style in (
        ("size", ""),
        (f"pinwire\n{micro}", "cyan"),
        (f"Pipe\n{micro}", ""),
        ("pinwire\nGB/s", "cyan"),
        ("Pipe\nGB/s", ""),
        ("speed-up", "bold"),
    ):
        table.add_column(heading, justify="right", style=style, overflow="fold")
    table.add_column("path", overflow="fold")
    for row in results.rows:
        table.add_row(
            text.size(row.nbytes),
            *(text.figure(row.microseconds(name)) for name in (PINWIRE, PIPE)),
            *(text.figure(row.gigabytes_per_second(name)) for name in (PINWIRE, PIPE)),
            f"{text.figure(row.speedup)}x",
            row.path,
        )
    console.print("pinwire and multiprocessing.Pipe: one way between two processes", style="bold")
    console.print(table)
    rounds = f"Medians of {results.rounds} rounds" if results.rounds > 1 else "One round"
    placement = _placement(results.cores)
    if results.address is not None:
        way = "an encrypted socket" if results.is_encrypted else results.transport
        placement = f"with {results.address} by {way}, and the Pipe over plain TCP"
    if results.device != "cpu":
        placement += f", in {results.device} memory, which the Pipe takes through the host"
    console.print(f"{rounds}, {placement}. The bytes came back right.")
    for reason in results.fallbacks:
        console.print(f"Fell back to streaming: {reason}. See pinwire info.")


def _placement(cores: tuple[int, int] | None) -> str:
    if cores is None:
        return "not pinned to cores"
    first, second = cores
    return f"both on core {first}" if first == second else f"on cores {first} and {second}"


def print_json(results: Results) -> None:
    rows = [
        {
            "bytes": row.nbytes,
            "path": row.path,
            "paths": dict(row.paths),
            "speedup": row.speedup,
            **{
                name: {
                    "latency_us": row.microseconds(name),
                    "gb_per_s": row.gigabytes_per_second(name),
                    "rounds_us": [seconds * 1e6 for seconds in times],
                }
                for name, times in row.times.items()
            },
        }
        for row in results.rows
    ]
    document = {
        "version": version("pinwire"),
        "address": results.address,
        "transport": results.transport,
        "encrypted": results.is_encrypted,
        "device": results.device,
        "cores": results.cores,
        "rounds": results.rounds,
        "fallbacks": results.fallbacks,
        "sizes": rows,
    }
    print(json.dumps(document, indent=2), flush=True)
