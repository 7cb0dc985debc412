"""The methods of moving an array that the benchmark compares, each using its fastest calls.

`drive` alternates between two buffers and resends what came back, so a byte that is corrupted on
any trip is still wrong at the end. It runs for a time rather than a count, and reads the clock
while the peer works.
"""

from collections import Counter
from multiprocessing.connection import Connection as PipeEnd
from time import perf_counter
from typing import NamedTuple, Protocol

import pinwire
from pinwire.cli.bench.buffers import Buffer, load, store

_END = 1  # the tag of the message that ends a turn


class Turn(NamedTuple):
    one_way: float  # seconds
    paths: Counter[str]


class Contender(Protocol):
    def drive(self, out: Buffer, back: Buffer, seconds: float) -> Turn:
        """Makes round trips for `seconds`, and at least one. Both buffers end up equal."""

    def echo(self, buffer: Buffer) -> None:
        """Sends each message back, as the far end of one `drive`."""


class Pinwire:
    def __init__(self, conn: pinwire.Connection) -> None:
        self._conn = conn

    def drive(self, out: Buffer, back: Buffer, seconds: float) -> Turn:
        send, receive, before = self._conn.send, self._conn.recv_into, self._paths()
        trips, more, start = 0, True, perf_counter()
        while more:
            send(out)
            more, trips = perf_counter() - start < seconds, trips + 1
            receive(back)
            out, back = back, out
        elapsed = perf_counter() - start
        paths = self._paths() - before
        send(out, _END)
        return Turn(elapsed / trips / 2, paths)

    def echo(self, buffer: Buffer) -> None:
        send, receive = self._conn.send, self._conn.recv_into
        while receive(buffer).tag != _END:
            send(buffer)

    def _paths(self) -> Counter[str]:
        paths = self._conn.stats()["received"]["paths"]
        return Counter({path: totals["messages"] for path, totals in paths.items()})


class Pipe:
    def __init__(self, end: PipeEnd) -> None:
        self._end = end

    def drive(self, out: Buffer, back: Buffer, seconds: float) -> Turn:
        send, receive = self._end.send_bytes, self._end.recv_bytes_into
        source, target = load(out).data, load(back).data
        trips, more, start = 0, True, perf_counter()
        while more:
            send(source)
            more, trips = perf_counter() - start < seconds, trips + 1
            receive(target)
            source, target = target, source
        elapsed = perf_counter() - start
        send(b"")
        return Turn(elapsed / trips / 2, Counter())

    def echo(self, buffer: Buffer) -> None:
        send, receive, view = self._end.send_bytes, self._end.recv_bytes_into, load(buffer).data
        while receive(view):
            send(view)


class DevicePipe:
    """Moves device memory through the host, as a user of a pipe has to."""

    def __init__(self, end: PipeEnd) -> None:
        self._end = end

    def drive(self, out: Buffer, back: Buffer, seconds: float) -> Turn:
        trips, more, start = 0, True, perf_counter()
        while more:
            self._end.send_bytes(load(out).data)
            more, trips = perf_counter() - start < seconds, trips + 1
            store(back, self._end.recv_bytes())
            out, back = back, out
        elapsed = perf_counter() - start
        self._end.send_bytes(b"")
        return Turn(elapsed / trips / 2, Counter())

    def echo(self, buffer: Buffer) -> None:
        while data := self._end.recv_bytes():
            store(buffer, data)
            self._end.send_bytes(load(buffer).data)
