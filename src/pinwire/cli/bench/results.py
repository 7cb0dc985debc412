"""What a run of the benchmark found."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

PINWIRE, PIPE = "pinwire", "pipe"
TITLES = {PINWIRE: "pinwire", PIPE: "multiprocessing.Pipe"}


@dataclass
class Row:
    """The results for one message size."""

    nbytes: int
    # For each contender, the mean one-way time of each round, in seconds.
    times: dict[str, list[float]] = field(default_factory=dict)
    paths: Counter[str] = field(default_factory=Counter)  # pinwire's messages, counted by path

    def microseconds(self, name: str) -> float:
        return median(self.times[name]) * 1e6

    def gigabytes_per_second(self, name: str) -> float:
        return self.nbytes / median(self.times[name]) / 1e9

    @property
    def speedup(self) -> float:
        """The median of the ratios within each round, since the machine's own speed drifts."""
        rounds = zip(self.times[PIPE], self.times[PINWIRE], strict=True)
        return median(theirs / ours for theirs, ours in rounds)

    @property
    def path(self) -> str:
        return self.paths.most_common(1)[0][0]


@dataclass
class Results:
    rows: list[Row]
    cores: tuple[int, int] | None  # None if the processes could not be pinned
    fallbacks: list[str]
    transport: str = "shm"
    address: str | None = None  # the far end's address, in a run between two hosts
    device: str = "cpu"
    is_encrypted: bool = False

    @property
    def rounds(self) -> int:
        return len(self.rows[0].times[PINWIRE])
