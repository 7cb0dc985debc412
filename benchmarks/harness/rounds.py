"""Measures rows: in each round, every column has one turn."""

import math
import random
import sys

from benchmarks.harness.peers import versions
from benchmarks.harness.rows import Result
from benchmarks.harness.teams import Team, TeamError

ROUNDS = 9


class Runner:
    """Keeps each peer's processes from one row to the next, until it is closed."""

    def __init__(self, cores, rounds, turn_seconds):
        self._cores, self._rounds, self._turn_seconds = cores, rounds, turn_seconds
        self._teams = {}
        self._random = random.Random(0)

    def measure(self, row):
        result = Result(row)
        entries = row.entries()
        for column, entry in entries.items():
            if versions(entry.peer) is None:
                result.absent[column] = "not installed"
        counts = {}
        for _ in range(self._rounds or row.rounds or ROUNDS):
            for column in self._order(row):
                if column in result.absent:
                    continue
                try:
                    if column not in counts:
                        counts[column] = row.count or self._calibrate(row, entries[column])
                    figures = self._turn(row, entries[column], counts[column])
                    result.samples.setdefault(column, []).append(figures[row.figure])
                    if not row.count:  # a stall while calibrating must not shorten every turn
                        fitting = self._fitting(row, counts[column], figures)
                        counts[column] = max(counts[column], fitting)
                except TeamError as error:
                    print(f"{row.name}: {column} failed: {error}", file=sys.stderr)
                    result.absent[column] = "failed"
                    result.samples.pop(column, None)
        return result

    def close(self):
        while self._teams:
            self._teams.popitem()[1].close()

    def _order(self, row):
        """Shuffled, with the compared turns together: the machine changes from moment to moment."""
        compared = ["pinwire", *row.rivals]
        self._random.shuffle(compared)
        return [*compared, *row.others]

    def _calibrate(self, row, entry):
        """The count that fills a turn. Finding it warms the peer up."""
        count = 1
        while True:
            fitting = self._fitting(row, count, self._turn(row, entry, count))
            if fitting <= 4 * count:
                return fitting
            count = min(fitting // 2, 100 * count)

    def _fitting(self, row, count, figures):
        return math.ceil(count * self._turn_seconds * row.turns / figures["elapsed"])

    def _turn(self, row, entry, count):
        key = entry.peer, row.placement
        team = None if row.new_processes else self._teams.pop(key, None)
        cores = [{self._cores[place] for place in places} for places in row.placement]
        team = team or Team(entry.peer, cores)
        figures = team.run(entry, count)  # a team that fails has ended its processes
        if row.new_processes:
            team.close()
        else:
            self._teams[key] = team
        return figures
