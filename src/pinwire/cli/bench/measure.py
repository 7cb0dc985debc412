"""Runs the contenders in turns between two processes, and checks what comes back."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection as PipeEnd
from time import monotonic

import numpy as np

import pinwire
from pinwire._linux.free_memory import headroom
from pinwire.cli import host, text
from pinwire.cli.bench import buffers
from pinwire.cli.bench.contenders import Contender, DevicePipe, Pinwire, Pipe, Turn
from pinwire.cli.bench.results import PINWIRE, PIPE, TITLES, Results, Row
from pinwire.cli.children import Child, ChildError

_ROUNDS = 16  # the goal; fewer fit when a single trip outlasts a turn
_MAX_TURN = 0.1  # seconds; a longer run gets more rounds
# A run needs this many times the largest message in memory: four buffers, and those of the Pipe on
# both sides.
_COPIES = 8

Orders = PipeEnd | pinwire.Connection


class BenchError(Exception):
    """The run gave no figures that can be trusted."""


def run(
    sizes: list[int], seconds: float, show_progress: Callable[[float], None], device: str = "cpu"
) -> Results:
    deadline = monotonic() + seconds
    check_memory(max(sizes))
    with ExitStack() as stack:
        conn, far_conn = map(stack.enter_context, pinwire.pair())
        pipe, far_pipe = map(stack.enter_context, multiprocessing.Pipe())
        cores = stack.enter_context(_pinned())

        def far_side() -> None:
            # Close the parent's ends, or the parent's death would go unnoticed here.
            conn.close()
            pipe.close()
            if cores:
                os.sched_setaffinity(0, {cores[1]})
            serve(contenders(far_conn, far_pipe, device), far_pipe, max(sizes), device)

        child = stack.enter_context(Child(far_side))
        far_conn.close()
        far_pipe.close()
        try:
            driver = Driver(contenders(conn, pipe, device), pipe, max(sizes), device)
            rows = rounds(driver, sizes, deadline, show_progress)
            return Results(rows, cores, list(conn.stats()["fallbacks"]), device=device)
        except (EOFError, OSError):
            try:
                child.result(timeout=5)
            except ChildError as cause:
                raise BenchError(f"the run did not finish: {cause}") from None
            raise


def check_memory(largest: int, copies: int = _COPIES) -> None:
    room, _ = headroom() or (None, "")
    if room is not None and copies * largest > room:
        raise BenchError(
            f"messages of {text.size(largest)} need about {text.size(copies * largest)} of "
            f"memory and {text.size(room)} is available; choose smaller --sizes"
        )


@contextmanager
def _pinned() -> Iterator[tuple[int, int] | None]:
    """Pins this thread to the first of the two cores that it yields, where that is allowed."""
    with ExitStack() as stack:
        cores = None
        with suppress(OSError):
            allowed = os.sched_getaffinity(0)
            chosen = host.two_cores(allowed)
            os.sched_setaffinity(0, {chosen[0]})
            stack.callback(os.sched_setaffinity, 0, allowed)
            cores = chosen
        yield cores


def contenders(
    conn: pinwire.Connection, pipe: PipeEnd, device: str = "cpu"
) -> dict[str, Contender]:
    return {PINWIRE: Pinwire(conn), PIPE: Pipe(pipe) if device == "cpu" else DevicePipe(pipe)}


def serve(
    contenders: Mapping[str, Contender], orders: Orders, largest: int, device: str = "cpu"
) -> None:
    buffer = buffers.allocate(largest, device)
    while True:
        match orders.recv():
            case (str(name), int(nbytes)) if name in contenders and 0 < nbytes <= largest:
                orders.send("ready")
                contenders[name].echo(buffer[:nbytes])
            case _:
                raise BenchError("the peer asked for a turn that there is not")


class Driver:
    def __init__(
        self, contenders: Mapping[str, Contender], orders: Orders, largest: int, device: str = "cpu"
    ) -> None:
        self.contenders, self._orders = contenders, orders
        self._expected = np.random.default_rng().integers(256, size=largest, dtype=np.uint8)
        self._out, self._back = buffers.allocate(largest, device), buffers.allocate(largest, device)

    def turn(self, name: str, nbytes: int, seconds: float) -> Turn:
        expected, out, back = self._expected[:nbytes], self._out[:nbytes], self._back[:nbytes]
        expected += 1  # so that a byte left over from the last turn is wrong
        buffers.store(out, expected)
        self._orders.send((name, nbytes))
        self._orders.recv()
        turn = self.contenders[name].drive(out, back, seconds)
        for buffer in map(buffers.load, (out, back)):
            if not np.array_equal(buffer, expected):
                at = int(np.argmax(buffer != expected))
                raise BenchError(
                    f"{TITLES[name]} returned wrong bytes: byte {at} of a {text.size(nbytes)} "
                    f"message is {buffer[at]}, not {expected[at]}"
                )
        return turn


def rounds(
    driver: Driver, sizes: list[int], deadline: float, show_progress: Callable[[float], None]
) -> list[Row]:
    names, start = list(driver.contenders), monotonic()
    budget = max(deadline - start, 1e-9)
    turn_seconds = min(budget / (_ROUNDS * len(sizes) * len(names)), _MAX_TURN)

    def play(rows: list[Row]) -> bool:
        """Adds a round to the rows, and says whether there is time for another."""
        began = monotonic()
        for row in rows:
            for name in names:
                turn = driver.turn(name, row.nbytes, turn_seconds)
                row.times.setdefault(name, []).append(turn.one_way)
                row.paths += turn.paths
                show_progress(min((monotonic() - start) / budget, 1))
        names.reverse()  # so that no contender always inherits the other's CPU caches
        return monotonic() - began < deadline - monotonic()

    # The first round is a warm-up, unless there is time for no other.
    rows = [Row(nbytes) for nbytes in sizes]
    if play(rows):
        rows = [Row(nbytes) for nbytes in sizes]
        while play(rows):
            pass
    return rows
