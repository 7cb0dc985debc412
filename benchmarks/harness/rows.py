"""What a benchmark declares: its rows, who is measured in each, and the targets."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.harness.peers import Peer

KIB, MIB, GIB = 2**10, 2**20, 2**30

# For each process, which of the two chosen cores it may use. Neighbours form a pair.
APART = ((0,), (1,))
ALONE = ((0,),)
ONE_CORE = ((0,), (0,))
FOUR_PAIRS = ((0, 1),) * 8


def size_text(size):
    unit, name = next(
        (pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if abs(size) >= pair[0]),
        (1, "B"),
    )
    return f"{size / unit:.4g} {name}"


def slug(size):
    return size_text(size).replace(" ", "")


class Entry:
    """Each process of `peer` calls `work(link, count, **arguments)`.

    That returns named figures, where less is better. The largest among the processes counts.
    """

    def __init__(self, peer: Peer, work: Callable, **arguments):
        self.peer, self.work, self.arguments = peer, work, arguments


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[float, float | None], bool]  # of pinwire's figure and its ratio


def at_most(limit):
    return Target(f"ratio ≤ {limit}", lambda figure, ratio: ratio <= limit)


def under(limit, text):
    return Target(f"< {text}", lambda figure, ratio: figure < limit)


def up_to(limit, text):
    return Target(f"≤ {text}", lambda figure, ratio: figure <= limit)


FASTER = Target("ratio < 1", lambda figure, ratio: ratio < 1)


@dataclass
class Row:
    name: str
    title: str
    subject: Entry
    target: Target
    rivals: dict[str, Entry] = field(default_factory=dict)  # the target is set against these
    others: dict[str, Entry] = field(default_factory=dict)  # these are only shown
    figure: str = "seconds"
    placement: tuple = APART
    count: int | None = None  # operations in a turn; by default, as many as fill it
    turns: float = 1  # the length of a turn, in usual turns
    rounds: int | None = None  # if not the usual number; the command line overrides it
    new_processes: bool = False  # memory kept from an earlier turn would hide its growth

    def entries(self):
        return {"pinwire": self.subject, **self.rivals, **self.others}


@dataclass
class Group:
    name: str
    title: str
    rows: list[Row]


def each(peers, work, **arguments):
    """The same work for several peers, each in a column of its own name."""
    return {peer.name: Entry(peer, work, **arguments) for peer in peers}


@dataclass
class Result:
    row: Row
    samples: dict[str, list[float]] = field(default_factory=dict)  # by column, one a round
    absent: dict[str, str] = field(default_factory=dict)  # "not installed" or "failed"

    def median(self, column):
        return statistics.median(self.samples[column])

    def ratios(self, rival):
        pairs = zip(self.samples["pinwire"], self.samples[rival], strict=True)
        return [ours / theirs for ours, theirs in pairs]

    @property
    def best_rival(self):
        """The one that pinwire does worst against."""
        present = [rival for rival in self.row.rivals if rival in self.samples]
        if not present or "pinwire" not in self.samples:
            return None
        return max(present, key=lambda rival: statistics.median(self.ratios(rival)))

    @property
    def ratio(self):
        return statistics.median(self.ratios(self.best_rival)) if self.best_rival else None

    @property
    def verdict(self):
        if "pinwire" in self.absent:
            return "failed"
        comparable = self.best_rival or not self.row.rivals
        if comparable and not self.row.target.holds(self.median("pinwire"), self.ratio):
            return "missed"
        return "not judged" if self.absent.keys() & self.row.rivals.keys() else "met"
